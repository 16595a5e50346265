"""The steps of a job's `[data]` as ONNX nodes. `expressions.operations` defines what they mean."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from blindsum.models.onnx_export.cells import OTHER_CHARACTER
from blindsum.models.onnx_export.dates import calendar
from blindsum.models.onnx_export.graph import Graph, Tensor
from blindsum.models.onnx_export.uses import is_word
from blindsum_common.arrays import Floats
from blindsum_common.tabular.reading.expressions.steps import ORDERINGS, Constant, Step
from blindsum_common.tabular.reading.expressions.values import (
    EXACT,
    LARGEST,
    Values,
    number_in,
    plain,
)

_MOST_DIGITS = 18
_SPACE = ord(" ")


def _logarithm(x: Tensor, base: int) -> Tensor:
    """A logarithm that is exact at the powers of its base, where FLOOR would show a difference."""
    quotient = x.apply("Log") / math.log(base)
    whole = quotient.apply("Round")
    return x.graph.node("Pow", base, whole).equals(x).choose(whole, quotient)


_NUMERIC: dict[str, Callable[..., Tensor]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": lambda a, b: a - (a / b).truncated() * b,
    "power": lambda a, b: (a + b).is_nan().choose(math.nan, a.apply("Pow", b)),
    "neg": operator.neg,
    "abs": abs,
    "ln": lambda a: a.apply("Log"),
    "log10": lambda a: _logarithm(a, 10),
    "log2": lambda a: _logarithm(a, 2),
    "exp": lambda a: a.is_nan().choose(a, a.apply("Exp")),
    "sqrt": lambda a: a.apply("Sqrt"),
    "floor": lambda a: a.apply("Floor"),
    "ceil": lambda a: a.apply("Ceil"),
    "least": lambda a, b: ((a < b) | b.is_nan()).choose(a, b),
    "greatest": lambda a, b: ((a > b) | b.is_nan()).choose(a, b),
    "date": lambda a: a,
}
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True, eq=False)
class Value:
    """A `Values` in a graph. Its text is a row of code points, as `cells.characters` gives."""

    known: Tensor
    number: Tensor
    code: Tensor
    text: Tensor
    is_computed: Tensor
    cell: Tensor | None = None  # The input, if this is a text column as it stands.

    @property
    def is_true(self) -> Tensor:
        return abs(self.number) > 0

    @property
    def is_false(self) -> Tensor:
        return self.number.equals(0)

    def where(self, chosen: Tensor, other: "Value") -> "Value":
        """These values in the chosen rows, and the other's elsewhere."""
        return Value(
            (chosen & self.known) | (~chosen & other.known),
            chosen.choose(self.number, other.number),
            chosen.choose(self.code, other.code),
            chosen.as_column().choose(self.text, other.text),
            (chosen & self.is_computed) | (~chosen & other.is_computed),
        )


def bounded(numbers: Tensor) -> Tensor:
    size = abs(numbers)
    return (size <= LARGEST).choose((size < 1 / LARGEST).choose(0, numbers), math.nan)


def as_code(numbers: Tensor) -> Tensor:
    return (abs(numbers) < EXACT).choose(numbers, math.nan)


class Compiler:
    """Adds expressions to a graph, on texts of `width` characters."""

    def __init__(self, graph: Graph, width: int) -> None:
        self._graph = graph
        self._width = width
        self.unreadable: list[Tensor] = []  # Rows whose result the graph cannot be sure of.

    def evaluate(self, steps: Sequence[Step], column: Callable[[str], Value]) -> Value:
        stack: list[tuple[Value, bool]] = []
        for step in steps:
            taken = [stack.pop() for _ in range(step.takes)][::-1]
            operands = [value for value, _ in taken]
            if step.operation == "column":
                result = column(step.word)
            elif step.operation in ORDERINGS:
                a, b = operands
                result = self._order(step.operation, a, b, any(word for _, word in taken))
            else:
                result = self._apply(step, operands)
            stack.append((result, step.operation == "constant" and is_word(step.constants[0])))
        return stack[0][0]

    def constant(self, constant: Constant) -> Value:
        values, tensor = Values.of_constant(constant), self._graph.tensor
        text = self._code_points([plain(constant) if isinstance(constant, str) else ""])
        parts = values.known, values.number, values.code, text, values.is_computed
        return Value(*map(tensor, parts))

    def number_cells(self, numbers: Tensor) -> Value:
        """A column that is given as numbers. Its texts are not known, and equal no others."""
        text, tensor = np.full((1, self._width), -1.0), self._graph.tensor
        number = bounded(numbers)
        return Value(~numbers.is_nan(), number, number, tensor(text), tensor(False))

    def find(self, value: Value, constants: Sequence[Constant]) -> Tensor:
        """The index of the constant that each value equals, or -1, as `Lookup` finds it."""
        numbers: dict[float, int] = {}
        codes: dict[float, int] = {}
        texts: dict[str, int] = {}
        for index, constant in enumerate(constants):
            if _is_text(constant):
                texts[plain(str(constant))] = index
                if abs(code := number_in(str(constant))) < EXACT:
                    codes[code] = index
            elif constant is not None:
                numbers[float(constant)] = index
        by_number, by_code = self._among(value.number, numbers), self._among(value.code, codes)
        found = (by_number > by_code).choose(by_number, by_code)
        if not texts:
            return found
        # Squared distances between rows of code points, which are exact in float64.
        listed = self._code_points([*texts])
        own = (value.text * value.text).row_sums().as_column()
        distances = own - value.text.apply("MatMul", 2 * listed.T) + (listed**2).sum(axis=1)
        by_text = _index(distances.equals(0), [*texts.values()])
        return ((by_text >= 0) & ~value.is_computed).choose(by_text, found)

    def _among(self, numbers: Tensor, indices: dict[float, int]) -> Tensor:
        if not indices:
            return self._graph.tensor(-1)
        return _index(numbers.as_column().equals(np.array([*indices], float)), [*indices.values()])

    def _code_points(self, texts: Sequence[str]) -> Floats:
        return np.array([[*map(ord, it.ljust(self._width, "\0"))] for it in texts], np.float64)

    def _numbers(self, numbers: Tensor) -> Value:
        numbers, no_text = bounded(numbers), self._graph.tensor(self._code_points([""]))
        return Value(~numbers.is_nan(), numbers, numbers, no_text, ~numbers.is_nan())

    def _truths(self, true: Tensor, known: Tensor) -> Value:
        number = known.choose(true.as_number(), math.nan)
        known = ~number.is_nan()
        return replace(self.constant(1), known=known, number=number, code=number, is_computed=known)

    def _apply(self, step: Step, operands: list[Value]) -> Value:
        if function := _NUMERIC.get(step.operation):
            return self._numbers(function(*(it.number for it in operands)))
        match step.operation, operands, step.constants:
            case "constant", [], [constant]:
                return self.constant(constant)
            case "round", [x], [int(digits)]:
                scaled = x.number * 10.0**digits
                rounded = (scaled + (scaled < 0).choose(-0.5, 0.5)).truncated()
                return self._numbers(rounded / 10.0**digits)
            case "and", [a, b], _:
                true = a.is_true & b.is_true
                return self._truths(true, true | a.is_false | b.is_false)
            case "or", [a, b], _:
                true = a.is_true | b.is_true
                return self._truths(true, true | (a.is_false & b.is_false))
            case "not", [a], _:
                return self._truths(a.is_false, ~a.number.is_nan())
            case "is null", [a], _:
                return self._numbers((~a.known).as_number())
            case "is", [a], [truth]:
                return self._numbers((a.is_true if truth else a.is_false).as_number())
            case "=", [a, b], _:
                return self._equal(a, b)
            case "in", [a], constants:
                found = self.find(a, constants) >= 0
                comparable = a.known if any(map(_is_text, constants)) else ~a.number.is_nan()
                return self._truths(found, found | (comparable & (None not in constants)))
            case "if", [otherwise, condition, then], _:
                return then.where(condition.is_true, otherwise)
            case "coalesce", [a, b], _:
                return a.where(a.known, b)
            case "like", [a], [str(pattern)]:
                return self._like(a, pattern)
            case "substr", [a], [int(first), int(count)]:
                return self._substring(a, first, count)
        return self._numbers(calendar(step, [it.number for it in operands]))

    def _order(self, sign: str, a: Value, b: Value, by_text: bool) -> Value:
        if not by_text:
            return self._truths(_ORDER[sign](a.number, b.number), ~(a.number + b.number).is_nan())
        differences = a.text - b.text
        first = (abs(differences) > 0).as_number().apply("ArgMax", axis=1)
        deciding = differences.apply("GatherElements", first, axis=1).column(0)
        known = a.known & b.known & ~a.is_computed & ~b.is_computed
        return self._truths(_ORDER[sign](deciding, 0), known)

    def _equal(self, a: Value, b: Value) -> Value:
        as_numbers = self._truths(a.number.equals(b.number), ~(a.number + b.number).is_nan())
        alike = abs(a.text - b.text).row_sums().equals(0) & (a.text.column(0) >= 0)
        # Texts that look alike may differ in their rare characters, or after the last one read.
        has_others = a.text.equals(OTHER_CHARACTER).as_number().row_sums() > 0
        unsure = alike & a.known & b.known & (has_others | (a.text.column(-1) > 0))
        self.unreadable.append(unsure & ~a.cell.equals(b.cell) if a.cell and b.cell else unsure)
        as_texts = self._truths(a.code.equals(b.code) | alike, a.known & b.known)
        return as_numbers.where(a.is_computed | b.is_computed, as_texts)

    def _like(self, a: Value, pattern: str) -> Value:
        matches, prefix = self._graph.tensor(True), pattern.removesuffix("%")
        for place, wanted in enumerate(prefix if pattern.endswith("%") else prefix + "\0"):
            character = a.text.column(place)
            matches &= character > 0 if wanted == "_" else character.equals(ord(wanted))
        return self._truths(matches, a.known & ~a.is_computed)

    def _substring(self, a: Value, first: int, count: int) -> Value:
        known = a.known & ~a.is_computed
        text = self._shifted(a.text, first - 1, count) * known.as_number().as_column()
        number = _plain_number([text.column(place) for place in range(count)])
        is_last = self._shifted(text, 1, self._width).equals(0)
        text = (text.equals(_SPACE) & is_last).choose(0, text)
        is_indented = text.column(0).equals(_SPACE).as_column()
        text = is_indented.choose(self._shifted(text, 1, self._width), text)
        return Value(known, number, as_code(number), text, self._graph.tensor(False))

    def _shifted(self, text: Tensor, start: int, count: int) -> Tensor:
        """Up to `count` characters from the place `start`, followed by zeros."""
        return text.apply(
            "MatMul", np.eye(self._width, k=-start) * (np.arange(self._width) < count)
        )


def _is_text(constant: Constant) -> bool:
    return isinstance(constant, str) or (isinstance(constant, int) and abs(constant) >= EXACT)


def _index(is_equal: Tensor, indices: Sequence[int]) -> Tensor:
    """The index that goes with the one true entry in each row, or -1."""
    return (is_equal.as_number() * np.array([it + 1.0 for it in indices])).row_sums() - 1


def _plain_number(characters: Sequence[Tensor]) -> Tensor:
    """The number that is written with only digits and at most one point, or NaN."""
    graph = characters[0].graph
    whole = digits = decimals = points = others = graph.tensor(0)
    for character in characters:
        is_digit = (character >= ord("0")) & (character <= ord("9"))
        is_point = character.equals(ord("."))
        whole = is_digit.choose(whole * 10 + character - ord("0"), whole)
        digits += is_digit.as_number()
        decimals += (is_digit & (points > 0)).as_number()
        points += is_point.as_number()
        others += (~is_digit & ~is_point & (character > 0)).as_number()
    valid = (digits > 0) & (digits <= _MOST_DIGITS) & (points <= 1) & others.equals(0)
    return valid.choose(whole / graph.node("Pow", 10, decimals), math.nan)
