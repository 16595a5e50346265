"""Cutting one dataset into simulated sites: by a column, evenly, or by Dirichlet label skew."""

import csv
import io
import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from blindsum.terminal import warn
from blindsum_common.arrays import Array, Indices
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.columns import Schema
from blindsum_common.storage.files import private_folder
from blindsum_common.tabular.histograms import table_bins
from blindsum_common.tabular.reading import limits
from blindsum_common.tabular.reading.cells import MISSING_MARKERS, bare, cell_key
from blindsum_common.tabular.reading.expressions.program import source_columns
from blindsum_common.tabular.reading.form import Form, FormOptions
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.rows import read_rows
from blindsum_common.tabular.settling.settle import settle_for
from blindsum_common.text import count_of, is_name

_MOST_SITES, _MOST_SKEWED = 10**8, 10**5
_LINE_BREAK = re.compile(r"[\r\n]")
_SPEC = re.compile(
    r"column:(.+)|even:([0-9]{1,9})|dirichlet:([0-9]{1,9})(?::([0-9]*\.?[0-9]+))?", re.I
)


class Split(Mapping[str, Path]):
    """Each site's data by name. Nothing is made for a site until it is asked for.

    A table is cut into files. A Python task's dataset is opened whole, and then cut by `alter`.
    """

    def __init__(self, spec: str, path: Path, job: Job, options: FormOptions, scratch: Path):
        found = _SPEC.fullmatch(spec.strip())
        if not found or job.vertical:
            raise InputError(
                "--split takes column:NAME, even:SITES or dirichlet:SITES:ALPHA, and a job that "
                "is not vertical."
            )
        column, even, skewed, alpha = found.groups()
        self._count, self._alpha = int(even or skewed or 1), float(alpha or 1) if skewed else None
        most = _MOST_SKEWED if skewed else _MOST_SITES
        if not 0 < self._count <= most or self._alpha == 0:
            raise InputError(
                f"--split {spec} needs from 1 to {most:,} sites, and an alpha above 0."
            )
        path.stat()
        self.path, self._seed, self._folder = path, job.seed, scratch / "split"
        # Every site opens a Python task's dataset whole, so all must shuffle it alike.
        self.data_key = secrets.token_hex(32)
        self._names: dict[str, int] = {}  # By a column. Otherwise sites are numbered.
        self._owners: Indices | None = None  # Each unit's site, unless they are dealt in turn.
        self._table: tuple[str, list[list[str]]] | None = None  # The header and each unit's lines.
        self.form: Form | None = None  # Of each site's file. Its spellings are the whole table's.
        if schema := job.schema_at(""):
            self._read(job, schema, column, options)
        elif column or job.privacy.unit == "person":
            raise InputError(
                "Only a table can be split by a column, or with persons kept whole. Give this "
                "task a file for each site, with --sites DIR."
            )
        self._order = [*self._names]

    def __len__(self) -> int:
        return len(self._names) or self._count

    def __iter__(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def __getitem__(self, name: str) -> Path:
        index = self._index(name)
        if self._table is None:
            return self.path
        header, units = self._table
        path = private_folder(self._folder) / f"{index}.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = (row for unit in self._chosen(index, len(units)) for row in units[unit])
            file.writelines([header, *rows])
        return path

    def name(self, index: int) -> str:
        return self._order[index] if self._order else f"site{index}"

    def alter(self, name: str, dataset: Any) -> Any:
        if self._table is not None:
            return dataset
        from torch.utils.data import Subset, TensorDataset

        if self._alpha and self._owners is None:
            whole = type(dataset) is TensorDataset
            labels = dataset.tensors[-1] if whole else [dataset[n][-1] for n in range(len(dataset))]
            if (labels := np.asarray(labels)).ndim != 1:
                raise InputError("A Dirichlet split needs examples that end with a class.")
            self._owners = self._skewed(labels)
        chosen = list(self._chosen(self._index(name), len(dataset)))
        if type(dataset) is TensorDataset:
            return TensorDataset(*(tensor[chosen] for tensor in dataset.tensors))
        return Subset(dataset, chosen)

    def _index(self, name: str) -> int:
        if self._names:
            return self._names[name]
        if not re.fullmatch(r"site(0|[1-9][0-9]{0,9})", name) or int(name[4:]) >= self._count:
            raise KeyError(name)
        return int(name[4:])

    def _chosen(self, index: int, units: int) -> Sequence[int]:
        if self._owners is None:
            return range(index, units, self._count)
        return list(map(int, np.flatnonzero(self._owners == index)))

    def _read(self, job: Job, schema: Schema, by: str | None, options: FormOptions) -> None:
        """Rows are copied whole, as text. Only a column can part a person's rows."""
        person = job.privacy.person if job.privacy.unit == "person" else None
        named = [*source_columns(schema), *filter(None, [person])]
        table = settle_for(self.path, named, options)
        rows = read_rows(
            self.path,
            table,
            schema,
            person=person,
            keep_ids=bool(person),
            max_values=limits.MAX_VALUES,
            whole=True,
        )
        spellings = {"decimal", "decimal_exceptions", "dates", "last_year", "labels"}
        header = [" ".join(name.split()) for name in table.header]
        self.form = Form(
            format="delimited", columns=header, **table.form.model_dump(include=spellings)
        )
        owners = self._by_column(by, named, options) if by else None
        if person and owners is not None:
            _warn_of_shared_persons(rows.ids, owners)
        units: dict[object, list[int]] = {}
        for row in range(len(rows)):
            key = cell_key(rows.ids[row]) if person and not by else row
            units.setdefault(key, []).append(row)
        batches = table.read(range(len(header)))
        lines = [_line(row) for batch in batches for row in zip(*batch, strict=True)]
        self._table = _line(header), [[lines[row] for row in unit] for unit in units.values()]
        firsts = [unit[0] for unit in units.values()]
        if self._alpha:
            if schema.target is None:
                raise InputError("A Dirichlet split needs a target. Use column:NAME or even:SITES.")
            outcome = schema.described[schema.target]
            owners = self._skewed(table_bins(outcome, rows.target[firsts]))
        self._owners = owners

    def _by_column(self, by: str, others: list[str], options: FormOptions) -> Indices:
        table = settle_for(self.path, [by, *others], options)
        positions = locate(self.path, table, [by])
        places: dict[str, int] = {}
        owners = []
        for text in (text for (cells,) in table.read(positions) for text in cells):
            if (key := cell_key(text)) not in places and key not in MISSING_MARKERS:
                places[key] = len(places)
                name = unicodedata.normalize("NFC", " ".join(bare(text).split()))
                self._names[name if is_name(name) else f"{len(places)} of the split"] = places[key]
            owners.append(places.get(key, -1))
        if not places:
            raise InputError(f"{by!r} is empty in every row of {self.path}. Name another column.")
        return np.array(owners)

    def _skewed(self, labels: Array) -> Indices:
        random, owners = np.random.default_rng(self._seed), np.empty(len(labels), np.int64)
        for label in np.unique(labels):
            chances = random.dirichlet([self._alpha or 1] * self._count)
            owners[labels == label] = random.choice(self._count, np.sum(labels == label), p=chances)
        return owners


def _warn_of_shared_persons(persons: Sequence[str], owners: Indices) -> None:
    """Even when quiet, since the epsilon in the results is then too low for these people."""
    places = {*zip(map(cell_key, persons), owners.tolist(), strict=True)}
    sites = Counter(key for key, owner in places if owner >= 0 and key not in MISSING_MARKERS)
    if shared := [count for count in sites.values() if count > 1]:
        warn(
            f"This split puts {count_of(len(shared), 'person')} at several sites. The reported "
            f"epsilon is one site's, so they get up to {max(shared)} times the epsilon, and a "
            "larger delta. Split by a column that is the same in all of a person's rows."
        )


def _line(cells: Sequence[str]) -> str:
    """A row as one line of CSV. To a job, a line break in a cell is a space like any other."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(_LINE_BREAK.sub(" ", cell) for cell in cells)
    return text.getvalue() + "\n"
