"""Checking that each step of an expression gets values of a kind that it can work on.

The check runs when a job is loaded, with any column taken to be of any kind. It runs again with a
table's form, which says which columns hold dates.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from blindsum_common.tabular.reading.expressions.dates import iso_day
from blindsum_common.tabular.reading.expressions.steps import (
    ORDERINGS,
    Constant,
    ExpressionError,
    Step,
)
from blindsum_common.tabular.reading.expressions.values import number_in, plain
from blindsum_common.text import listing


class Kind(Enum):
    """What a value can be. Each member's value is its name in a message."""

    NUMBER = "a number"
    TEXT = "a text"
    CELL = "a number or a text"
    DATE = "a date"
    ANY = "a value"
    NULL = "NULL"


@dataclass(frozen=True)
class Operand:
    """What is known of a value before any row is read."""

    kind: Kind
    # The table's columns whose cells it can be, unchanged or shifted by some days.
    columns: frozenset[str] = frozenset()
    # The constants that it can be, as the branches of a CASE are.
    constants: tuple[Constant, ...] = ()
    is_constant: bool = False

    def __str__(self) -> str:
        named = listing([repr(name[:100]) for name in sorted(self.columns)], 3)
        return f"{self.kind.value} ({named})" if named else self.kind.value


_NUMBER = Operand(Kind.NUMBER)
_DATE_ADVICE = "Write a date as '2020-01-31', and make it a number with YEAR() or a difference"


class KindChecker:
    """Checks expressions, and notes how they use the table's columns."""

    def __init__(self, column: Callable[[str], Operand]) -> None:
        self._column = column
        self.numeric: set[str] = set()  # Used as numbers or dates.
        self.dated: set[str] = set()  # Used as dates.
        self.doubtful: set[str] = set()  # Used in a way that suits both numbers and dates.
        self.compared: dict[str, list[Constant]] = {}  # What each is compared with.

    def check(self, steps: Sequence[Step]) -> Operand:
        """Return what an expression gives. Raises ExpressionError."""
        stack: list[Operand] = []
        for step in steps:
            operands = [stack.pop() for _ in range(step.takes)][::-1]
            try:
                stack.append(self._result(step, operands))
            except ExpressionError as error:
                raise ExpressionError(str(error), step.at) from None
        return stack[0]

    def condition(self, operand: Operand) -> Operand:
        """Require something that is true or false."""
        is_number = operand.is_constant and not isinstance(operand.constants[0], bool | None)
        if operand.kind in (Kind.TEXT, Kind.DATE) or is_number:
            raise ExpressionError(
                f"{operand} is not a condition. Compare it with something, as in x IN ('a', 'b')"
            )
        return self.number(operand)

    def number(self, operand: Operand) -> Operand:
        """Require a number."""
        if operand.kind is Kind.DATE:
            raise ExpressionError(f"{operand} stands where a number is needed. {_DATE_ADVICE}")
        if operand.kind is Kind.TEXT:
            raise ExpressionError(
                'a text stands where a number is needed. A column\'s name takes "double quotes"'
            )
        self.numeric |= operand.columns
        return _NUMBER

    def _date(self, operand: Operand) -> Operand:
        if operand.kind not in (Kind.DATE, Kind.ANY, Kind.NULL):
            raise ExpressionError(f"{operand} stands where a date is needed. {_DATE_ADVICE}")
        self.numeric |= operand.columns
        self.dated |= operand.columns
        return Operand(Kind.DATE, operand.columns)

    def _result(self, step: Step, operands: list[Operand]) -> Operand:
        match step.operation, operands:
            case "column", []:
                return self._column(step.word)
            case "constant", []:
                return _constant(step.constants[0])
            case "and" | "or" | "not" | "is", _:
                for operand in operands:
                    self.condition(operand)
            case "is null", _:
                pass
            case "in", [subject]:
                for constant in step.constants:
                    self._compare(subject, _constant(constant), ordered=False)
            case sign, [a, b] if sign == "=" or sign in ORDERINGS:
                self._compare(a, b, ordered=sign != "=")
                self._compare(b, a, ordered=sign != "=")
            case "like" | "substr", [subject]:
                return self._text_operation(step, subject)
            case "if", [otherwise, condition, then]:
                self.condition(condition)
                return self._either(then, otherwise)
            case "coalesce", [a, b]:
                return self._either(a, b)
            case "least" | "greatest", [a, b]:
                return self._sum(self._either(a, b), _NUMBER, subtracts=False)
            case "+" | "-", [a, b]:
                return self._sum(a, b, subtracts=step.operation == "-")
            case "date" | "shift", [date]:
                return self._date(date)
            case "part" | "boundaries" | "elapsed", _:
                for operand in operands:
                    self._date(operand)
            case _:
                for operand in operands:
                    self.number(operand)
        return _NUMBER

    def _compare(self, a: Operand, b: Operand, *, ordered: bool) -> None:
        for name in a.columns if b.is_constant else ():
            self.compared.setdefault(name, []).append(b.constants[0])
        kinds = {a.kind, b.kind}
        if Kind.TEXT in kinds:
            # A column of dates may have words too, such as "ongoing".
            is_date = Kind.DATE in kinds and (ordered or not (a.columns or b.columns))
            if Kind.NUMBER in kinds or is_date:
                raise ExpressionError(
                    f'{a} is compared with {b}. A column\'s name takes "double quotes", and a date '
                    "is written as '2020-01-31'"
                )
            if ordered and not (a.is_constant or b.is_constant):
                raise ExpressionError("a text can be ordered only against a fixed one, as 'I60'")
        elif Kind.DATE in kinds:
            self._date(a)
            self._date(b)
        elif ordered or Kind.NUMBER in kinds:
            self.numeric |= a.columns | b.columns
        if kinds == {Kind.ANY}:
            self.doubtful |= a.columns | b.columns

    def _text_operation(self, step: Step, subject: Operand) -> Operand:
        if subject.kind is Kind.NUMBER or (subject.kind is Kind.DATE and not subject.columns):
            raise ExpressionError(f"{subject} has no text. Use a column, or compare with BETWEEN")
        if step.operation == "substr":
            return Operand(Kind.CELL)
        for name in subject.columns:
            self.compared.setdefault(name, []).append(step.word.replace("_", "0").rstrip("%"))
        return _NUMBER

    def _either(self, a: Operand, b: Operand) -> Operand:
        kinds = {a.kind, b.kind} - {Kind.NULL}
        if Kind.DATE in kinds:
            return Operand(Kind.DATE, self._date(a).columns | self._date(b).columns)
        kind = Kind.CELL if len(kinds) > 1 else next(iter(kinds), Kind.NULL)
        constants = tuple(dict.fromkeys(a.constants + b.constants))
        return Operand(kind, a.columns | b.columns, constants)

    def _sum(self, a: Operand, b: Operand, *, subtracts: bool) -> Operand:
        """A date plus or minus some days is a date, and a difference of dates is a number."""
        self.numeric |= a.columns | b.columns
        if b.kind is Kind.DATE and subtracts:
            self._date(a)
            self._date(b)
            return _NUMBER
        if b.kind is Kind.DATE:
            a, b = b, a
        self.number(b)
        if b.kind is Kind.ANY and a.kind in (Kind.ANY, Kind.DATE) and subtracts:
            self.doubtful |= a.columns | b.columns
            return Operand(Kind.ANY)
        if a.kind in (Kind.DATE, Kind.ANY):
            return replace(a, constants=(), is_constant=False)
        self.number(a)
        return Operand(Kind.ANY, b.columns) if b.kind is Kind.ANY and not subtracts else _NUMBER


def _constant(constant: Constant) -> Operand:
    if not isinstance(constant, str):
        kind = Kind.NULL if constant is None else Kind.NUMBER
    elif iso_day(plain(constant)) is not None:
        kind = Kind.DATE
    else:
        kind = Kind.TEXT if math.isnan(number_in(constant)) else Kind.CELL
    return Operand(kind, constants=(constant,), is_constant=True)
