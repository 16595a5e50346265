"""How a job's expressions use each of the table's columns, which decides its input's type."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from blindsum.models.onnx_export.dates import ISO_LENGTH
from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.expressions.program import Expression, Program
from blindsum_common.tabular.reading.expressions.steps import ORDERINGS, Constant, Step
from blindsum_common.tabular.reading.expressions.values import (
    EXACT,
    TEXT_LENGTH,
    number_in,
    plain,
)

_LONGEST_CONSTANT = 200


class _Origin(NamedTuple):
    """What a value can be, unchanged: the cells of some columns, or some constants."""

    columns: frozenset[str] = frozenset()
    constants: tuple[Constant, ...] = ()
    is_substring: bool = False


class Uses:
    """The columns that are read as texts, as numbers and as dates, by their `cell_key`s."""

    def __init__(self, program: Program) -> None:
        """Raises InputError for an expression that cannot be exported."""
        checked = program.check()
        self.dates = checked.dated
        # In `a - b` both may be numbers, or both dates. The job does not say which.
        self.dates_or_numbers = checked.doubtful - checked.dated - program.described.keys()
        self.calculated = checked.numeric
        self.numbers = {*checked.numeric}  # Those, and what is compared with a number.
        self.texts = self.dates | self.dates_or_numbers
        self.width = ISO_LENGTH  # So many characters of each text decide every result.
        self.alphabet: set[str] = set()
        self._derived: dict[str, _Origin] = {}
        for key, expression in program.derived.items():
            self._derived[key] = origin = self._follow(expression)
            if column := program.described.get(key):
                listed = [
                    *column.missing,
                    *(it for group in column.groups.values() for it in group),
                ]
                self._compare(origin, listed, expression)
        if program.where:
            self._follow(program.where)

    def _follow(self, expression: Expression) -> _Origin:
        stack: list[_Origin] = []
        for step in expression.steps:
            operands = [stack.pop() for _ in range(step.takes)][::-1]
            stack.append(self._step(step, operands, expression))
        return stack[0]

    def _step(self, step: Step, operands: list[_Origin], expression: Expression) -> _Origin:
        match step.operation, operands:
            case "column", []:
                key = cell_key(step.word)
                return self._derived.get(key, _Origin(frozenset([key])))
            case "constant", []:
                self._make_room(step.constants, expression)
                return _Origin(constants=step.constants)
            case ("if", [a, _, b]) | ("coalesce", [a, b]):
                is_substring = a.is_substring or b.is_substring
                return _Origin(a.columns | b.columns, a.constants + b.constants, is_substring)
            case "in", [a]:
                self._compare(a, step.constants, expression)
            case "like", [a]:
                self.texts |= a.columns
                self._make_room([step.word], expression)
            case "substr", [a]:
                self.texts |= a.columns
                self.width = max(self.width, sum(int(it or 0) for it in step.constants))
                return _Origin(is_substring=True)
            case "=", [a, b]:
                self._compare(a, b.constants, expression)
                self._compare(b, a.constants, expression)
                if (a.columns or a.is_substring) and (b.columns or b.is_substring):
                    self.numbers |= a.columns | b.columns
                    self.width = max(self.width, TEXT_LENGTH + 1)
            case sign, [a, b] if sign in ORDERINGS:
                self._compare(a, b.constants, expression)
                self._compare(b, a.constants, expression)
                if not all(str(it).isascii() for it in a.constants + b.constants):
                    raise InputError(
                        f"Cannot export {expression.key}, which orders texts against one that is "
                        "not ASCII. Use `blindsum predict`, or train with IN in its place."
                    )
        return _Origin()

    def _compare(self, a: _Origin, constants: Iterable[Constant], expression: Expression) -> None:
        for constant in constants:
            self._make_room([constant], expression)
            if needs_text(constant):
                self.texts |= a.columns
            if constant is not None and not is_word(constant):
                self.numbers |= a.columns

    def _make_room(self, constants: Iterable[Constant], expression: Expression) -> None:
        for text in (plain(str(it)) for it in constants if isinstance(it, str) or needs_text(it)):
            if len(text) > _LONGEST_CONSTANT:
                raise InputError(
                    f"Cannot export {expression.key}, which has a text of over "
                    f"{_LONGEST_CONSTANT} characters. Use `blindsum predict`."
                )
            self.width = max(self.width, len(text) + 2)
            self.alphabet |= {*text}


def is_word(constant: Constant) -> bool:
    """Whether a constant is a text that stands for no number and no date."""
    return isinstance(constant, str) and math.isnan(number_in(constant))


def needs_text(constant: Constant) -> bool:
    """Whether a constant is a word, or a code that is too long for a float64."""
    return isinstance(constant, str | int) and not abs(number_in(str(constant))) < EXACT
