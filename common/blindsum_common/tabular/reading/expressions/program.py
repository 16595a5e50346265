"""All of a job's expressions: the columns that they read, and whether a table's form suits them."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from blindsum_common.settings.columns import Column, Schema
from blindsum_common.settings.data import data_of
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.expressions.kinds import Kind, KindChecker, Operand
from blindsum_common.tabular.reading.expressions.steps import MAX_STEPS, ExpressionError, Step
from blindsum_common.tabular.reading.expressions.values import Lookup, Values
from blindsum_common.tabular.reading.form import Form
from blindsum_common.text import listing


class DatesError(ValueError):
    """A table's form does not say how to read a column as an expression needs it."""

    def __init__(self, problem: str, option: str = "") -> None:
        super().__init__(problem)
        self.option = option  # What the table's owner could add to the command that settles it.


@dataclass(frozen=True)
class Expression:
    """One parsed expression of a job file."""

    key: str  # Its place in the file.
    text: str
    steps: tuple[Step, ...]

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """The columns that it names, by their `cell_key`."""
        return {cell_key(it.word): it.word for it in self.steps if it.operation == "column"}

    @property
    def meaning(self) -> tuple[object, ...]:
        """A value that is equal for expressions that differ only in layout or in names' case."""
        return tuple(
            (
                it.operation,
                it.takes,
                cell_key(it.word) if it.operation == "column" else it.constants,
            )
            for it in self.steps
        )


@dataclass(frozen=True)
class Program:
    """A schema's expressions. The keys of both mappings are the `cell_key`s of columns' names."""

    derived: Mapping[str, Expression]  # In order.
    where: Expression | None
    described: Mapping[str, Column]

    @classmethod
    def of(cls, schema: Schema) -> Self:
        """Parse a schema's `[data]`, which may be empty. Raises ExpressionError."""
        data = data_of(schema)
        derived: dict[str, Expression] = {}
        undefined = {*map(cell_key, data.derive)}
        for name, text in data.derive.items():
            expression = _parse(f"data.derive.{name[:100]}", text)
            if not cell_key(name) or cell_key(name) in derived:
                raise ExpressionError(
                    f"{expression.key}: the name is empty or used twice (case and spaces do not "
                    "count). Choose another"
                )
            for key in undefined & expression.names.keys():
                raise ExpressionError(
                    f"{expression.key}: {expression.names[key][:100]!r} is not derived yet. A "
                    "derivation needs a new name, and can use only those above it"
                )
            undefined.remove(cell_key(name))
            derived[cell_key(name)] = expression
        where = None if data.where is None else _parse("data.where", data.where)
        program = cls(derived, where, {cell_key(k): it for k, it in schema.described.items()})
        for key, expression in derived.items():
            if key in program.described and program.described[key].wildcards:
                raise ExpressionError(
                    f"{expression.key}: a derived column cannot have wildcards. Group its codes in "
                    "the expression, as in CASE WHEN code LIKE 'E11%' THEN 'diabetes' END"
                )
        if sum(len(it.steps) for it in program.expressions) > MAX_STEPS:
            raise ExpressionError(
                f"[data] is over the limit of {MAX_STEPS:,} operations. Use IN for lists"
            )
        return program

    @property
    def expressions(self) -> list[Expression]:
        return [*self.derived.values(), *filter(None, [self.where])]

    @functools.cached_property
    def sources(self) -> dict[str, str]:
        """The table's columns that the expressions name, by their keys."""
        named = (pair for it in self.expressions for pair in it.names.items())
        return {key: name for key, name in named if key not in self.derived}

    def columns_read(self, names: Iterable[str]) -> list[str]:
        """The table's columns: those of `names` that are not derived, and then the sources."""
        direct = [name for name in names if cell_key(name) not in self.derived]
        taken = {*map(cell_key, direct)}
        return direct + [name for key, name in self.sources.items() if key not in taken]

    def only(self, names: Iterable[str], *, where: bool) -> Self:
        """What it takes to derive these columns, and with `where` to filter the rows."""
        kept = self.where if where else None
        needed = {*map(cell_key, names), *(kept.names if kept else ())}
        for key, expression in reversed([*self.derived.items()]):
            if key in needed:
                needed |= expression.names.keys()
        derived = {key: it for key, it in self.derived.items() if key in needed}
        return replace(self, derived=derived, where=kept)

    def check(self, kinds: Mapping[str, Kind] | None = None) -> KindChecker:
        """Check each expression, given the `kinds` of some sources. Raises ExpressionError."""
        return self._checked(kinds or {})[0]

    def check_form(self, form: Form) -> KindChecker:
        """Check the expressions against a table's settled dates. Raises DatesError."""
        spellings = {key: form.spelling_of(key) for key in self.sources}
        kinds = {key: Kind.DATE for key, it in spellings.items() if it not in (None, "none")}
        kinds |= {key: Kind.ANY for key, it in spellings.items() if it in ("empty", "unsettled")}
        kinds |= {key: Kind.CELL for key, it in spellings.items() if it == "none"}
        if form.dates is None:  # What the job describes as numbers or categories is not dates.
            kinds = dict.fromkeys(self.sources.keys() & self.described.keys(), Kind.CELL)
        try:
            uses = self.check(kinds)
        except ExpressionError as error:
            raise DatesError(str(error)) from None
        used = uses.dated | uses.doubtful
        if form.dates is None and used:
            raise DatesError(
                f"{self._named(used)} may hold dates, and the table was registered before their "
                "spelling was recorded"
            )
        if unsettled := [key for key in used | uses.numeric if spellings[key] == "unsettled"]:
            raise DatesError(
                f"it is not settled how the dates in {self._named(unsettled)} are written",
                "--dates day-first or --dates month-first, or for one column --dates NAME=ORDER",
            )
        return uses

    def warnings(self) -> list[str]:
        """What is allowed, and probably not meant."""
        used = self.only(self.described, where=True).derived
        found = [
            f"{it.key} has no effect: name it in [task], or use it in another expression."
            for key, it in self.derived.items()
            if key not in used
        ]
        for key, result in self._checked({})[1].items():
            if (column := self.described.get(key)) is None or not column.groups:
                continue
            values = [value for group in column.groups.values() for value in group]
            lookup = Lookup([*values, *column.missing])
            given = (it for it in result.constants if it is not None)
            if absent := [repr(it) for it in given if lookup.find(Values.of_constant(it))[0] < 0]:
                found.append(
                    f"{self.derived[key].key} can be {listing(absent, 3)}, which [task] does not "
                    "list for it. That counts as missing."
                )
        return found

    def _checked(self, kinds: Mapping[str, Kind]) -> tuple[KindChecker, dict[str, Operand]]:
        results: dict[str, Operand] = {}

        def column(name: str) -> Operand:
            key = cell_key(name)
            if key in results:
                return replace(results[key], is_constant=False)
            return Operand(kinds.get(key, Kind.ANY), frozenset([key]))

        checker = KindChecker(column)
        for key, expression in zip([*self.derived, None], self.expressions, strict=False):
            try:
                result = checker.check(expression.steps)
                if key is None:
                    checker.condition(result)
                    continue
                results[key] = result
                if key in self.described and not self.described[key].groups:
                    if result.kind is Kind.TEXT:
                        raise ExpressionError("it is a text. Give it categories, not min and max")
                    checker.number(result)
            except ExpressionError as error:
                raise error.placed(expression.key, expression.text) from None
        return checker, results

    def _named(self, keys: Collection[str]) -> str:
        return listing([repr(self.sources[key][:100]) for key in sorted(keys)], 5)


def source_columns(schema: Schema) -> list[str]:
    """The names of all the columns that a table needs, to be read by this schema."""
    return Program.of(schema).columns_read(schema.described)


@functools.lru_cache(maxsize=256)
def _parse(key: str, text: str) -> Expression:
    # sqlglot is slow to import, and most jobs do without it.
    from blindsum_common.tabular.reading.expressions.parsing import parse

    try:
        return Expression(key, text, parse(text))
    except ExpressionError as error:
        raise error.placed(key, text) from None
