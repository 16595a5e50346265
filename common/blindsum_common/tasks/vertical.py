"""The `[task]` table of a job of kind `vertical`, and the settings that such a job can have."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, model_validator

from blindsum_common.settings.columns import MAX_COLUMNS, Column, PlainSchema, Schema, match_key
from blindsum_common.settings.job import Code, ExecutorName, JobSettings
from blindsum_common.settings.toml import AnyCase, Name, Section
from blindsum_common.tasks.python import PythonTask
from blindsum_common.tasks.table import TableTask, Target

MAX_PARTIES = 20
# Of embeddings in one batch, which a party holds and sends at once.
_MAX_BATCH_VALUES = 2**22


class Party(Section):
    """The columns that one party holds."""

    columns: dict[str, Column] = Field(default_factory=dict, max_length=MAX_COLUMNS)


class VerticalTask(Target):
    """Split learning, for parties that hold different columns about the same people."""

    executor: ClassVar[ExecutorName] = "split"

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
    def code(self) -> Code | None:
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
        """The length of an embedding."""
        return self.outputs if self.model == "linear" else self.hidden[0]

    def table_of(self, party: str) -> TableTask:
        """One party's part, for reading and scaling. The label holder's may have no columns."""
        target = {name: getattr(self, name) for name in Target.model_fields}
        return TableTask.model_construct(**target, columns=self.parties[party].columns)

    def trained_as(self) -> str:
        """All that a scoring job must have in common with the job that trained its model."""
        return self.model_dump_json(exclude={"score"})

    def schema_at(self, site: str) -> Schema | None:
        if site not in self.parties:
            return None
        if site == self.label_holder and not self.score:
            return self.table_of(site)
        return PlainSchema(self.parties[site].columns)

    @property
    def id_columns(self) -> list[str]:
        return [self.id]

    @classmethod
    def defaults(cls, raw: dict[str, Any]) -> dict[str, Any]:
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

    def problem(self, job: JobSettings) -> str | None:
        privacy, given = job.privacy, job.aggregation
        if privacy.enabled or privacy.epsilon or privacy.noise_multiplier:
            return (
                "a vertical job gives no differential privacy for records, persons or sites. "
                "Remove privacy.unit, epsilon and noise_multiplier; privacy.label_epsilon "
                "protects the labels"
            )
        if privacy.label_epsilon is not None and self.classes is None:
            return "privacy.label_epsilon needs classes. Cut the target into some, or remove it"
        if sorted(job.sites or []) != sorted(self.parties) or job.min_sites != len(self.parties):
            return "a vertical job runs at all its parties. Remove sites, min_sites and colluders"
        if given.protocol != "masking" or given.grouped or job.compression.active:
            return (
                "a vertical job has a protocol of its own. Remove [aggregation] and [compression]"
            )
        if job.training.participation < 1 or job.training.is_local:
            return "parties take every step together. Remove training.participation and algorithm"
        if (job.training.batch_size or _MAX_BATCH_VALUES) * self.width > _MAX_BATCH_VALUES:
            return f"set training.batch_size to at most {_MAX_BATCH_VALUES // self.width}"
        return None
