"""The `[task]` table of a job of kind `vertical`, and the settings that such a job can have."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from blindsum_common.settings.toml import AnyCase, Name, Section
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import MAX_COLUMNS, Column, TableTask, Target, match_key

if TYPE_CHECKING:
    from blindsum_common.job.spec import Job

MAX_PARTIES = 20
# Of embeddings in one batch, which a party holds and sends at once.
_MAX_BATCH_VALUES = 2**22


class Party(Section):
    columns: dict[str, Column] = Field(default_factory=dict, max_length=MAX_COLUMNS)


class VerticalTask(Target):
    kind: Annotated[Literal["vertical"], AnyCase]
    id: str = Field(min_length=1)
    label_holder: Name
    parties: dict[Name, Party] = Field(min_length=2, max_length=MAX_PARTIES)
    model: Annotated[Literal["linear", "mlp"], AnyCase] = "mlp"
    entry: str | None = None
    files: list[str] = Field(default_factory=list)
    options: dict[str, JsonValue] = Field(default_factory=dict)
    score: str | None = Field(None, pattern=r"^[a-z0-9][a-z0-9-]{0,63}$")

    @model_validator(mode="after")
    def _check_parties(self) -> Self:
        if self.label_holder not in self.parties:
            raise ValueError(f"label_holder should be one of {', '.join(self.parties)}")
        if match_key(self.id) == match_key(self.target):
            raise ValueError("id and target name one column; name two")
        for name, party in self.parties.items():
            if not party.columns and name != self.label_holder:
                raise ValueError(f"the party {name} has no columns; list some, or remove it")
            self.check_columns(party.columns, self.id)
        if self.code is None and (self.files or self.options):
            raise ValueError("files and options need an entry")
        return self

    @property
    def code(self) -> PythonTask | None:
        """The custom modules, as the bundle that sites approve."""
        if self.entry is None:
            return None
        return PythonTask(kind="python", entry=self.entry, files=self.files, options=self.options)

    @property
    def feature_parties(self) -> list[str]:
        return sorted(self.parties.keys() - {self.label_holder})

    @property
    def outputs(self) -> int:
        """One logit for each class, or one number."""
        return len(self.classes or [0])

    @property
    def width(self) -> int:
        """Of an embedding."""
        return self.outputs if self.model == "linear" else self.hidden[0]

    def table_of(self, party: str) -> TableTask:
        """One party's part, for reading and scaling. The label holder's may have no columns."""
        target = {name: getattr(self, name) for name in Target.model_fields}
        return TableTask.model_construct(**target, columns=self.parties[party].columns)

    def trained_as(self) -> str:
        """All that a scoring job must have in common with the job that trained its model."""
        return self.model_dump_json(exclude={"score"})


def vertical_defaults(raw: dict[str, Any]) -> dict[str, Any]:
    parties = raw["task"].get("parties")
    names = sorted(parties) if isinstance(parties, dict) and parties else None
    defaults: dict[str, dict[str, Any]] = {
        "training": {"rounds": 10, "batch_size": 256, "learning_rate": 0.003},
        "privacy": {"unit": "none", "colluders": 0},
        "aggregation": {"min_sites": len(names or [0])},
    }
    filled = {"sites": names} | raw
    for section, values in defaults.items():
        if isinstance(given := raw.get(section, {}), dict):
            filled[section] = values | given
    if raw["task"].get("score") and isinstance(filled["training"], dict):
        filled["training"]["rounds"] = 1
    return filled


def vertical_problem(job: "Job", task: VerticalTask) -> str | None:
    privacy, given = job.privacy, job.aggregation
    if privacy.enabled or privacy.epsilon or privacy.noise_multiplier:
        return (
            "a vertical job gives no differential privacy for records, persons or sites. Remove "
            "privacy.unit, epsilon and noise_multiplier; privacy.label_epsilon protects the labels"
        )
    if privacy.label_epsilon is not None and task.classes is None:
        return "privacy.label_epsilon needs classes. Cut the target into some, or remove it"
    if sorted(job.sites or []) != sorted(task.parties) or job.min_sites != len(task.parties):
        return "a vertical job runs at all its parties. Remove sites, min_sites and colluders"
    if given.protocol != "masking" or given.grouped or job.compression.active:
        return "a vertical job has a protocol of its own. Remove [aggregation] and [compression]"
    if job.training.participation < 1 or job.training.is_local:
        return "parties take every step together. Remove training.participation and algorithm"
    if (job.training.batch_size or _MAX_BATCH_VALUES) * task.width > _MAX_BATCH_VALUES:
        return f"set training.batch_size to at most {_MAX_BATCH_VALUES // task.width}"
    return None
