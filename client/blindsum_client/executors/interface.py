"""What the daemon asks of a worker, and what comes back. Nothing here needs torch."""

import enum
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Protocol, Self, TypeAlias

from pydantic import BaseModel, ConfigDict

from blindsum_client.datasets.registration import Registration
from blindsum_client.policy.ranks import Ranks
from blindsum_common.arrays import Array, Floats
from blindsum_common.errors import BlindsumError
from blindsum_common.privacy.query import Parameters

_REPORT_LINES, _WARNINGS, _LINE_LENGTH = 2010, 100, 500

FailureKind: TypeAlias = Literal[
    "data",  # The dataset cannot be opened.
    "empty ids",
    "duplicate ids",
    "similar ids",
    "rounded ids",
    "checkpoint",  # A vertical job's part of the model is missing, or is of another job.
    "persons",  # The task does not say who each example belongs to.
    "model",  # The model differs from the manifest, or differential privacy cannot cover it.
    "batch",  # On made-up values, the task mixes the examples of a batch or keeps state.
    "rows",  # The same, but seen only on the site's own rows.
    "import",  # The task's code cannot be loaded.
    "task",  # The task's code raised.
    "memory",
    "not finite",
    "timeout",
    "crash",
]

# The kinds that another version of the data may cure.
DATA_FAILURES = ("data", "empty ids", "duplicate ids", "similar ids", "rounded ids")


class WorkError(BlindsumError):
    """Only `kind` may leave the site. The message and the traceback are for its administrator."""

    def __init__(self, kind: FailureKind, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.trace = trace


class Message(BaseModel):
    """A value that crosses between the daemon and its worker, as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


def _cut(text: str, length: int) -> str:
    return text[:length].encode(errors="backslashreplace").decode()


class Failure(Message):
    """A WorkError, as it crosses from the worker."""

    kind: FailureKind
    message: str
    trace: str

    @classmethod
    def of(cls, error: WorkError) -> Self:
        message, trace = (_cut(text[-20_000:], 20_000) for text in (str(error), error.trace))
        return cls(kind=error.kind, message=message, trace=trace)

    def error(self) -> WorkError:
        return WorkError(self.kind, self.message, self.trace)


class Setup(Message):
    """All that a worker is told about its site's part in one job."""

    site: str
    job: str  # As JSON.
    manifest: str  # As JSON.
    code: Path  # The folder that holds a Python task's bundle.
    state: Path  # A private folder for what stays at the site between rounds.
    data: Path
    snapshot: Path | None = None  # A folder for the job's version of the data, if it keeps one.
    accepted: str | None = None  # That version's fingerprint, once the site has accepted one.
    person: str | None  # The dataset's column of persons, whatever the job protects.
    registration: Registration | None = None  # Built-in tasks read a table by its form.
    # In hexadecimal: the secret of the coins that send units to validation, and the secret seed of
    # whatever a task's own code draws at random as it opens the data.
    split_key: str
    data_key: str
    split_by_place: bool = False  # As in `Account`.
    code_hash: str = ""
    ranks: Ranks = Ranks()
    device: str = "auto"  # As in the policy.


class DeviceReport(Message):
    """Which device was chosen and why, for the site's administrator."""

    text: str
    failed: bool = False  # Whether a GPU was tried, and did not work.


class Prepared(Message):
    """What the daemon learns about the data. None of it leaves the site as it is."""

    units: int  # Persons, or else examples, in the training part.
    fingerprint: str  # Changes when the data do.
    report: list[str]  # How the data fit the job.
    warnings: list[str]
    broken: Failure | None = None  # Why the task failed on every example that was tried.
    device: DeviceReport | None = None  # For a task that had a choice.

    def bounded(self) -> Self:
        """Cut the text far below any limit, since its length depends on the job and the rows."""
        report = [_cut(line, _LINE_LENGTH) for line in self.report[:_REPORT_LINES]]
        warnings = [_cut(line, _LINE_LENGTH) for line in self.warnings[:_WARNINGS]]
        return self.model_copy(update={"report": report, "warnings": warnings})


class LocalNoise(Message):
    """One round of DP-SGD."""

    sigma: float
    rate: float
    steps: int
    expected_units: float  # In a sample, by the declared size: what a noisy sum is divided by.


class SplitStep(enum.IntEnum):
    """What a party's worker can be asked. Rows are places in the party's own table."""

    # For each row: its ID's digest in four places, its spelling's, its first key's, and its label.
    IDS = 101
    BEGIN = 102  # Scale the columns by the rows, and build the first model.
    RESTORE = 103  # Load the round, and give the stamp that it was saved with.
    SAVE = 104
    EMBED = 105  # For training.
    UPDATE = 106  # By the gradient of the last embedding.
    LEARN = 107  # From the others' embeddings, whose gradient it gives.
    EMBED_FIXED = 108
    PREDICT = 109
    MEASURE = 110  # The job's metrics, of what was predicted for the rows.
    WRITE_SCORES = 111


class Request(Message):
    """One query to answer, from the inputs loaded last."""

    query: str  # Its name, or in a vertical job that of a SplitStep.
    round: int
    clip: float = math.inf  # These two are as in `Parameters`.
    resolution: float = math.inf
    local_noise: LocalNoise | None = None
    examples_per_second: float | None = None  # As the administrator declared it.
    # A public bound on the units in the part that is read, or zero. Work on a table is padded to
    # it, and a torch task takes its number of seats from it.
    padded_units: int = 0

    def parameters(self, inputs: Mapping[str, Array], site: str = "") -> Parameters:
        return Parameters(self.round, self.clip, self.resolution, inputs, site)


class Executor(Protocol):
    """Answers one job's queries from one site's data. Each method raises WorkError."""

    def prepare(self) -> Prepared:
        """Build the task and its model, then open the data and split them."""

    def load(self, name: str, data: Array) -> None:
        """Take a public input, as bytes. `data` is only borrowed, and may be read-only."""

    def compute(self, request: Request, out: Floats) -> None:
        """Overwrite `out` with the site's vector."""

    def commit(self) -> None:
        """The last training vector was released, so keep the local state that came with it."""
