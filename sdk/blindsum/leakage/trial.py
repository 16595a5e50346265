"""One run of the inline simulator, with a view of each total that its coordinator opens."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from blindsum.leakage.probe import Probe
from blindsum.simulation import inline
from blindsum.simulation.federation import SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum_client.executors.interface import Setup
from blindsum_common.algorithms.base import Findings, Step
from blindsum_common.algorithms.training.algorithm import FederatedTraining
from blindsum_common.algorithms.training.combining import GroupMeans
from blindsum_common.algorithms.training.state import TrainingState, TrainingStep
from blindsum_common.arrays import Floats
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.model.manifest import FlatModel
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.aggregate import Aggregate
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions

AnyProbe = TypeVar("AnyProbe", bound=Probe)


@dataclass(frozen=True)
class LeakageSetup:
    """The job as written, the folder of its file, and each site's data."""

    job: Job
    source: Path
    data: Mapping[str, Path]
    options: FormOptions = NO_OPTIONS

    @property
    def sites(self) -> list[str]:
        return self.job.sites or sorted(self.data)


@dataclass(frozen=True)
class ObservedUpdate:
    """One opened total of training, decoded as the coordinator decodes it."""

    round: int
    sites: list[str]
    clip: float
    model: FlatModel  # That the sites were sent.
    update: Floats  # Of the weights.


class _EnoughError(Exception):
    pass


class _WatchedTraining(FederatedTraining):
    """Training as it always is, which also shows each round's updates and its new model."""

    def __init__(
        self, study: Study, show: Callable[[list[ObservedUpdate], FlatModel, FlatModel], None]
    ) -> None:
        super().__init__(study.job, study.manifest, study.digest)
        self._show = show

    def update(
        self, state: TrainingState, step: Step, aggregate: Aggregate
    ) -> tuple[TrainingState, Findings]:
        after, findings = super().update(state, step, aggregate)
        if isinstance(step, TrainingStep):
            updates = []
            for total in aggregate.totals:
                means = GroupMeans(self.compressor, [total])
                decoded, _ = means.decompressed(functools.partial(_row, means), step.codec)
                change = decoded(slice(0, self.manifest.weight_count))
                updates.append(
                    ObservedUpdate(
                        step.round, total.survivors, total.plan.clip, state.model, change
                    )
                )
            self._show(updates, state.model, after.result())
        return after, findings


class Trial(Generic[AnyProbe]):
    """Runs a job on probes. `watch` is shown each total, and returns True to end the run there."""

    def __init__(
        self,
        make: Callable[[Setup], AnyProbe],
        watch: Callable[[ObservedUpdate], bool] | None = None,
    ) -> None:
        self.probes: dict[str, AnyProbe] = {}
        self.models: list[FlatModel] = []  # The first and the final one.
        self.participants: set[str] = set()
        self.epsilon: float | None = None
        self._make, self._watch, self._enough = make, watch, False

    @contextlib.contextmanager
    def run(self, subject: LeakageSetup, job: Job) -> Iterator[None]:
        """Run the job to its end, and then the block, which can still use the sites' probes."""
        with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
            root = Path(scratch)
            simulated = SimulatedFederation(
                root, job, subject.source, subject.data, subject.options
            )
            with contextlib.suppress(_EnoughError):
                summary, _ = inline.run(
                    simulated,
                    root / "out",
                    self._show,
                    Misbehaviour({}, []),
                    self._executor,
                    algorithms=lambda study: _WatchedTraining(study, self._see),
                )
                if summary.state != "finished":
                    raise _failure(summary)
                self.epsilon = summary.epsilon
            yield

    def _executor(self, setup: Setup, alter: Callable[[Any], Any]) -> AnyProbe:
        self.probes[setup.site] = self._make(setup)
        return self.probes[setup.site]

    def _show(self, lines: list[str], summary: Summary) -> None:
        if self._enough:
            raise _EnoughError

    def _see(self, updates: list[ObservedUpdate], before: FlatModel, after: FlatModel) -> None:
        for update in updates:
            self.participants.update(update.sites)
            self._enough = self._enough or bool(self._watch and self._watch(update))
        self.models = [self.models[0] if self.models else before, after]


def require_data(subject: LeakageSetup) -> None:
    """Refuse at once whatever `simulate` would refuse, also where no test applies."""
    with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
        SimulatedFederation(
            Path(scratch), subject.job, subject.source, subject.data, subject.options
        )


def _row(means: GroupMeans, span: slice) -> Floats:
    row: Floats = means.rows(span)[0]
    return row


def _failure(summary: Summary) -> BlindsumError:
    text = f"The simulated job {summary.state}: {summary.detail}."
    if summary.refusals:
        return InputError(f"{text} Mend the data or the job until `blindsum simulate` runs it.")
    return BlindsumError(text)
