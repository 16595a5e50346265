"""`job draft`: from a file to the text of a job that is known to load."""

import tomllib
from collections.abc import Sequence
from pathlib import Path

from blindsum.drafting.dictionary import draft_from_dictionary
from blindsum.drafting.entries import ColumnDescription, ExcludedColumn
from blindsum.drafting.render import render
from blindsum.drafting.sample import draft_from_sample
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import MAX_CATEGORIES, MAX_COLUMNS
from blindsum_common.settings.toml import MAX_FILE_BYTES, validate
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.text import listing, printable, require_name


def draft_job(
    path: Path,
    *,
    target: str,
    dataset: str,
    person: str | None = None,
    features: Sequence[str] | None = None,
    options: FormOptions = NO_OPTIONS,
    dictionary: bool = False,
) -> str:
    """Return a commented job file for the sample of rows, or the data dictionary, at `path`."""
    require_name(dataset, "a dataset")
    if features is not None:
        features = list({cell_key(name): name for name in features if name.strip()}.values())
    _check_roles(target, person, features)
    source = draft_from_dictionary if dictionary else draft_from_sample
    draft = source(path, target, person, features, options)

    kept = [entry for entry in draft.features if isinstance(entry, ColumnDescription)]
    if not kept:
        reasons = [
            f"{quoted(e.name)} ({e.reason})"
            for e in draft.features
            if isinstance(e, ExcludedColumn)
        ]
        raise InputError(
            f"{path} has no column that can be a feature. "
            + (f"Left out: {printable(listing(reasons, 5))}. " if reasons else "")
            + (
                "Give ranges and codes."
                if dictionary
                else "Try a sample with more rows or columns."
            )
        )
    text = render(draft, dataset, person)
    if (
        len(kept) > MAX_COLUMNS
        or sum(len(entry.categories) for entry in kept) > MAX_CATEGORIES
        or len(text.encode()) > MAX_FILE_BYTES
    ):
        raise InputError(
            f"{path} describes more than a job may hold ({MAX_COLUMNS:,} columns, "
            f"{MAX_CATEGORIES:,} categories, 1 MiB). Choose columns with --features A,B,..."
        )
    validate(Job, tomllib.loads(text), f"The job drafted from {path}")
    return text


def _check_roles(target: str, person: str | None, features: Sequence[str] | None) -> None:
    """Raise InputError if an option names no column, or a column is given two roles."""
    roles = {"--target": target} | ({} if person is None else {"--person": person})
    for option, name in roles.items():
        if not cell_key(name):
            raise InputError(f"{option} is empty. Give the name of a column.")
        if cell_key(name) in map(cell_key, features or []):
            raise InputError(f"{quoted(name)} is given as {option}, so remove it from --features.")
    if person is not None and cell_key(person) == cell_key(target):
        raise InputError(f"{quoted(person)} is both --target and --person. Name two columns.")
    if features is not None and not features:
        raise InputError("--features names no column. List some, as in --features age,sex.")
