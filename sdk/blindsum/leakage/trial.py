"""One run of the inline simulator, with a view of each total that its coordinator opens."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from unittest import mock

from blindsum.leakage.probe import Probe
from blindsum.simulation import inline
from blindsum.simulation.federation import SimulatedFederation
from blindsum.simulation.misbehaviour import Misbehaviour
from blindsum_client.executors.interface import Setup
from blindsum_common.algorithms.training.coding import Coding
from blindsum_common.algorithms.training.combining import Means
from blindsum_common.algorithms.training.update import advance
from blindsum_common.arrays import Floats
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import FlatModel
from blindsum_common.results.summary import Summary
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_server.aggregation.collector import Aggregate
from blindsum_server.jobs import runner
from blindsum_server.storage.checkpoint import Checkpoint

AnyProbe = TypeVar("AnyProbe", bound=Probe)


@dataclass(frozen=True)
class Stage:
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


class Trial(Generic[AnyProbe]):
    """`watch` is shown each total, and returns True to end the run there."""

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
    def run(self, stage: Stage, job: Job) -> Iterator[None]:
        """The job has ended by the time of the block, which can still use its sites' engines."""
        with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
            root = Path(scratch)
            simulated = SimulatedFederation(root, job, stage.source, stage.data, stage.options)
            # A real coordinator has no way to hand out its totals, and should not gain one.
            tapped = mock.patch.object(runner, advance.__name__, self._advance)
            with tapped, contextlib.suppress(_EnoughError):
                honest = Misbehaviour({}, [])
                summary, _ = inline.run(simulated, root / "out", self._show, honest, self._engine)
                if summary.state != "finished":
                    raise _failure(summary)
                self.epsilon = summary.epsilon
            yield

    def _engine(self, setup: Setup, alter: Callable[[Any], Any]) -> AnyProbe:
        self.probes[setup.site] = self._make(setup)
        return self.probes[setup.site]

    def _show(self, lines: list[str], summary: Summary) -> None:
        if self._enough:
            raise _EnoughError

    def _advance(
        self, job: Job, before: Checkpoint, aggregate: Aggregate, coding: Coding
    ) -> Checkpoint:
        for total in aggregate.totals if self._watch else ():
            mean = functools.partial(_row, Means(job, [total], coding.compared))
            length = sum(segment.length for segment in total.plan.segments)
            decoded = coding.decode(mean, length, dataclasses.replace(before))
            update = decoded(slice(0, before.model.manifest.weight_count))
            seen = ObservedUpdate(
                total.plan.round, total.survivors, total.plan.clip, before.model, update
            )
            self._enough = self._enough or bool(self._watch and self._watch(seen))
        after = advance(job, before, aggregate, coding)
        self.participants.update(aggregate.survivors)
        self.models = [self.models[0] if self.models else before.model, after.result()]
        return after


def require_data(stage: Stage) -> None:
    """Refuse at once whatever `simulate` would refuse, also where no test applies."""
    with tempfile.TemporaryDirectory(prefix="blindsum-") as scratch:
        SimulatedFederation(Path(scratch), stage.job, stage.source, stage.data, stage.options)


def _row(means: Means, span: slice) -> Floats:
    row: Floats = means.rows(span)[0]
    return row


def _failure(summary: Summary) -> BlindsumError:
    text = f"The simulated job {summary.state}: {summary.detail}."
    if summary.refusals:
        return InputError(f"{text} Mend the data or the job until `blindsum simulate` runs it.")
    return BlindsumError(text)
