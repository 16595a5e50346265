"""An expression as steps in postfix order. Each takes values from a stack, and puts one back."""

from dataclasses import dataclass
from typing import TypeAlias

# None is NULL. A date is its text, as in "2020-01-31".
Constant: TypeAlias = str | int | float | bool | None

MAX_STEPS = 2_000
ORDERINGS = frozenset({"<", "<=", ">", ">="})
DATE_PARTS = ("year", "quarter", "month", "week", "day", "dow", "isodow", "doy")
DATE_UNITS = ("year", "quarter", "month", "week", "day")


@dataclass(frozen=True)
class Step:
    """One operation."""

    operation: str
    takes: int  # So many values from the stack.
    constants: tuple[Constant, ...]  # What is fixed about it, such as a column's name or a list.
    at: int  # About where it stands in the expression, counting characters from 0.

    @property
    def word(self) -> str:
        """Its first constant as text: a column's name, a pattern, or a part of a date."""
        return str(self.constants[0])


class ExpressionError(ValueError):
    """An expression is wrong. The message gives the remedy, and has no full stop."""

    def __init__(self, problem: str, at: int | None = None) -> None:
        super().__init__(problem)
        self.at = at

    def placed(self, key: str, text: str) -> "ExpressionError":
        """The same error, with the key of the expression `text` and the place in it."""
        if self.at is None:
            return ExpressionError(f"{key}: {self}")
        excerpt = text[self.at : self.at + 24]
        return ExpressionError(f"{key}, near character {self.at + 1} ({excerpt!r}): {self}")
