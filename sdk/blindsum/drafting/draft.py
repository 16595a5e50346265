"""`job draft`: from a file to the text of a job that is known to load."""

import tomllib
from collections.abc import Mapping, Sequence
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
    features = distinct_features({"--target": target, "--person": person}, features)
    source = draft_from_dictionary if dictionary else draft_from_sample
    draft = source(path, target, person, features, options)

    kept = [entry for entry in draft.features if isinstance(entry, ColumnDescription)]
    if not kept:
        raise no_columns(path, draft.features, dictionary)
    if len(kept) > MAX_COLUMNS or sum(len(entry.categories) for entry in kept) > MAX_CATEGORIES:
        raise _too_large(path)
    return checked(render(draft, dataset, person), path)


def distinct_features(
    roles: Mapping[str, str | None], features: Sequence[str] | None
) -> list[str] | None:
    """Return each feature once. `roles` gives the column of each option that names one.

    Raises InputError if an option names no column, or a column is given two roles.
    """
    by_key = {cell_key(name): name for name in features or [] if name.strip()}
    options: dict[str, str] = {}
    for option, name in roles.items():
        if name is None:
            continue
        if not (key := cell_key(name)):
            raise InputError(f"{option} is empty. Give the name of a column.")
        if key in by_key:
            raise InputError(f"{quoted(name)} is given as {option}, so remove it from --features.")
        if options.setdefault(key, option) != option:
            raise InputError(
                f"{quoted(name)} is both {options[key]} and {option}. Name two columns."
            )
    if features is not None and not by_key:
        raise InputError("--features names no column. List some, as in --features age,sex.")
    return None if features is None else [*by_key.values()]


def no_columns(
    path: Path, entries: Sequence[ColumnDescription | ExcludedColumn], dictionary: bool
) -> InputError:
    """Return the error for a draft that has left out every column."""
    reasons = [f"{quoted(e.name)} ({e.reason})" for e in entries if isinstance(e, ExcludedColumn)]
    return InputError(
        f"{path} has no column that can be a feature. "
        + (f"Left out: {printable(listing(reasons, 5))}. " if reasons else "")
        + ("Give ranges and codes." if dictionary else "Try a sample with more rows or columns.")
    )


def checked(text: str, path: Path) -> str:
    """Return the text of the job that was drafted from `path`, once it is known to load."""
    if len(text.encode()) > MAX_FILE_BYTES:
        raise _too_large(path)
    validate(Job, tomllib.loads(text), f"The job drafted from {path}")
    return text


def _too_large(path: Path) -> InputError:
    return InputError(
        f"{path} describes more than a job may hold ({MAX_COLUMNS:,} columns, "
        f"{MAX_CATEGORIES:,} categories, 1 MiB). Choose columns with --features A,B,..."
    )
