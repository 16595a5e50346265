"""What a site settled about a dataset when it was added, and checking a job against that.

A job is accepted or refused by this record, before any row is read.
"""

from collections import Counter
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from blindsum_client.policy.rules import RefusalError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import MAX_COLUMNS
from blindsum_common.tabular.reading.cells import cell_key, shorten
from blindsum_common.tabular.reading.expressions.program import DatesError, Program, source_columns
from blindsum_common.tabular.reading.form import NO_OPTIONS, Form, FormOptions
from blindsum_common.text import listing, nearest

_SHOWN = 10
CHOSEN = "your choice"  # The reason for a column that was named in --keep-back.


class Registration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    form: Form | None = None  # None if only a task's own code can read the dataset.
    problem: str = ""  # Why it has no form. This can quote the file, so it stays at the site.
    options: FormOptions = NO_OPTIONS  # What the administrator said of its form.
    not_a_table: bool = False  # The administrator said so.
    kept_back: dict[str, str] = Field(default_factory=dict)  # Why, by column.
    offered_anyway: list[str] = Field(default_factory=list)  # By the administrator's choice.
    loose_ids: bool | None = None  # Whether 007 and 7 are one person. None if nobody has said.
    one_row_each: bool = False  # The administrator said that no person has two rows.
    not_persons: list[str] = Field(default_factory=list)  # Said so of these repeating IDs.
    max_columns: int = MAX_COLUMNS + 2  # That one job may read.

    @property
    def is_query(self) -> bool:
        """Whether the rows come from a database, so that there is no file to watch or hash."""
        return self.form is not None and self.form.format == "database"

    @property
    def offered(self) -> list[str]:
        columns = self.form.columns if self.form else []
        uses = Counter(map(cell_key, columns))
        named_once = (name for name in columns if cell_key(name) and uses[cell_key(name)] == 1)
        return [name for name in named_once if name not in self.kept_back]


def columns_read(job: Job, site: str) -> tuple[list[str], list[str]] | None:
    """The table's columns that a job reads at a site, and any ID by which it matches rows.

    None if the job has its own way to read a dataset.
    """
    schema = job.schema_at(site)
    return None if schema is None else (source_columns(schema), job.task.id_columns)


def require_columns(job: Job, site: str, registration: Registration | None) -> None:
    """Raise RefusalError unless the dataset offers every column that a job would read here."""
    if (schema := job.schema_at(site)) is None:
        if registration and registration.is_query:
            raise RefusalError(
                "data",
                "only jobs on tables can read the dataset",
                "It is a database query. Export its rows to a file, and add that as a dataset.",
            )
        return
    names, ids = source_columns(schema), job.task.id_columns
    if registration is None or registration.form is None:
        problem = registration.problem if registration else "Its file could not be read."
        raise RefusalError(
            "data",
            "the dataset is not registered as a table; the site's log has more",
            f"{problem} Then run `blindsum client update`.",
        )
    known = {cell_key(name): name for name in registration.form.columns if cell_key(name)}
    if absent := [name for name in [*names, *ids] if cell_key(name) not in known]:
        guess = nearest(shorten(absent[0]), known.values())
        hint = f"Is it {guess!r}? " if guess else ""
        raise RefusalError(
            "columns",
            f"the table has no {_named(absent)}",
            f"{hint}If the file has gained columns, run `blindsum client update`.",
        )
    offered = {*map(cell_key, registration.offered)}
    # Rows can be matched by an ID that is kept back, unless the administrator chose that.
    chosen = {cell_key(name) for name, why in registration.kept_back.items() if why == CHOSEN}
    withheld = [name for name in names if cell_key(name) not in offered]
    withheld += [name for name in ids if cell_key(name) in chosen]
    if withheld:
        raise RefusalError(
            "columns",
            f"the site keeps back {_named(withheld)}",
            "To allow a column, run `blindsum client update` with --offer.",
        )
    if len({*map(cell_key, names + ids)}) < len(names + ids):
        raise RefusalError("columns", "two of the job's names stand for one column")
    if max(len(names), len(schema.described)) > registration.max_columns:
        most = registration.max_columns
        raise RefusalError("columns", f"a job may read at most {most} columns of this table")
    try:
        Program.of(schema).check_form(registration.form)
    except DatesError as error:
        remedy = "Run `blindsum client update`, which shows the columns that hold dates."
        if error.option:
            remedy = f"Run `blindsum client update` with {error.option}."
        raise RefusalError("dates", str(error), remedy) from None


def require_not_withheld(job: Job, site: str, registration: Registration | None) -> None:
    """Raise RefusalError if a job reads a column that the administrator chose to keep back."""
    names, ids = columns_read(job, site) or ([], [])
    kept_back = registration.kept_back if registration else {}
    chosen = {cell_key(name) for name, why in kept_back.items() if why == CHOSEN}
    if withheld := [name for name in [*names, *ids] if cell_key(name) in chosen]:
        raise RefusalError("columns", f"the site keeps back {_named(withheld)}")


def _named(names: list[str]) -> str:
    return listing([repr(name[:100]) for name in names], _SHOWN)
