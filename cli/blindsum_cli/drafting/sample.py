"""Drafting from a sample of rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from blindsum.errors import InputError
from blindsum_cli.drafting.entries import Described, Draft, LeftOut
from blindsum_cli.drafting.judge import judge_feature, judge_target, rare_below
from blindsum_cli.drafting.tally import Tally
from blindsum_client.tables import limits
from blindsum_client.tables.cells import bare, cell_key
from blindsum_client.tables.form import FormOptions
from blindsum_client.tables.header import locate
from blindsum_client.tables.settling import settle


def draft_from_sample(
    path: Path,
    target: str,
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> Draft:
    (outcome,), entries, remarks = describe_sample(path, [target], person, features, options)
    return Draft(outcome, entries, remarks)


def describe_sample(
    path: Path,
    targets: Sequence[str],
    person: str | None,
    features: Sequence[str] | None,
    options: FormOptions,
) -> tuple[list[Described], list[Described | LeftOut], list[str]]:
    """The target, if there is one, the other columns, and remarks."""
    roles = [*targets] if person is None else [*targets, person]
    named = [*roles, *(features or [])]
    table = settle(path, options, [{cell_key(name)} for name in named], features and named)
    positions = locate(path, table, named)
    unusable: list[LeftOut] = []
    if features is None:
        others, unusable = _other_columns(table.header, positions)
        positions += others

    names = [table.header[position] for position in positions]
    tallies = [Tally(bare(name), table.form.decimal_of(name)) for name in names]
    rows = 0
    people: set[str] = set()
    for cells in table.read(positions):
        rows += len(cells[0])
        limits.check_shape(path, rows, len(positions), limits.MAX_VALUES)
        owners = None if person is None else [cell_key(cell) for cell in cells[len(targets)]]
        people.update(owners or [])
        for tally, texts in zip(tallies, cells, strict=True):
            tally.add(texts, owners)
    if not rows:
        raise InputError(
            f"{path} has a header and no rows to draft from. Give a sample with rows, or describe "
            "the columns in a data dictionary and add --dictionary."
        )

    units = len(people) or rows
    outcomes = [judge_target(tally.summary(), units) for tally in tallies[: len(targets)]]
    entries: list[Described | LeftOut] = [
        judge_feature(tally.summary(), units, chosen=features is not None)
        for tally in tallies[len(roles) :]
    ]
    remark = (
        "Drafted from a sample. A job file is public: the coordinator and every site see it, and "
        "no privacy guarantee covers it. Ranges are rounded, and categories of fewer than "
        f"{rare_below(units)} {'rows' if person is None else 'people'} are left out, but the "
        "sample must still be fit to publish. Check every line before you submit."
    )
    return outcomes, [*entries, *unusable], [remark, *table.notes]


def _other_columns(header: Sequence[str], taken: Sequence[int]) -> tuple[list[int], list[LeftOut]]:
    """The positions of the remaining columns that a job could name, and the rest."""
    uses = Counter(map(cell_key, header))
    last_named = max(position for position, name in enumerate(header) if cell_key(name))
    positions, unusable = [], []
    for position, name in enumerate(header[: last_named + 1]):
        if not cell_key(name):
            unusable.append(LeftOut(f"column {position + 1}", "no name"))
        elif uses[cell_key(name)] > 1:
            unusable.append(LeftOut(bare(name), "the name is used more than once"))
        elif position not in taken:
            positions.append(position)
    return positions, unusable
