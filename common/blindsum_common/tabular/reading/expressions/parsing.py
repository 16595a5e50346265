"""Turning an expression into steps. Whatever is not listed here is refused."""

import re
from collections.abc import Sequence

from sqlglot import exp

from blindsum_common.tabular.reading.expressions.dates import iso_day, written_date
from blindsum_common.tabular.reading.expressions.steps import (
    DATE_PARTS,
    DATE_UNITS,
    MAX_STEPS,
    Constant,
    ExpressionError,
    Step,
)
from blindsum_common.tabular.reading.expressions.syntax import CALL, TOO_DEEP, syntax_tree
from blindsum_common.tabular.reading.expressions.values import LARGEST, TEXT_LENGTH, plain
from blindsum_common.text import nearest

_MAX_DEPTH = 100
_ARITHMETIC = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}
_COMPARISONS = {exp.EQ: "=", exp.NEQ: "<>", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
# Each function, as it is shown to someone who gave it the wrong arguments.
_USAGE = {
    **dict.fromkeys(("abs", "ln", "log10", "log2", "exp", "sqrt", "floor", "ceil"), "x"),
    **dict.fromkeys(("upper", "lower", "trim"), "text"),
    **dict.fromkeys(("date", "year", "quarter", "month", "day"), "date"),
    **dict.fromkeys(("coalesce", "least", "greatest"), "a, b, ..."),
    "power": "x, 2",
    "round": "x, 1",
    "nullif": "x, 99",
    "left": "code, 3",
    "substr": "code, 1, 3",
    "starts_with": "code, 'I63'",
    "date_part": "'year', date",
    "date_diff": "'day', start, end",
    "timestampdiff": "YEAR, start, end",
}
_SYNONYMS = {
    "ceiling": "ceil",
    "pow": "power",
    "ifnull": "coalesce",
    "datepart": "date_part",
    "datediff": "date_diff",
    "dayofmonth": "day",
}
_AS_DATE = "Write a date as '2020-01-31'"


def parse(text: str) -> tuple[Step, ...]:
    """The steps of an expression. Raises ExpressionError."""
    translator = _Translator()
    translator.add(syntax_tree(text))
    return tuple(translator.steps)


class _Translator:
    """Walks a syntax tree, and collects its steps."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._at = 0
        self._depth = 0

    def add(self, node: exp.Expr) -> None:
        """Add the steps that leave this node's value on the stack."""
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise self._error(TOO_DEEP)
        self._at = node.meta.get("start", self._at)
        self._translate(node)
        self._depth -= 1

    def _emit(
        self, operation: str, *operands: exp.Expr, fixed: Sequence[Constant] = (), more: int = 0
    ) -> None:
        """Add an operation on these operands, and on `more` values that are there before them."""
        for operand in operands:
            self.add(operand)
        if len(self.steps) >= MAX_STEPS:
            raise self._error(f"it is over the limit of {MAX_STEPS:,} operations. Use IN for lists")
        self.steps.append(Step(operation, len(operands) + more, tuple(fixed), self._at))

    def _fold(self, operation: str, operands: Sequence[exp.Expr]) -> None:
        self.add(operands[0])
        for operand in operands[1:]:
            self._emit(operation, operand, more=1)

    def _error(self, problem: str) -> ExpressionError:
        return ExpressionError(problem, self._at)

    def _translate(self, node: exp.Expr) -> None:
        if _is_constant(node):
            self._emit("constant", fixed=[self._constant(node)])
            return
        match node:
            case exp.Paren():
                self.add(node.this)
            case exp.Column() if not node.table and isinstance(node.this, exp.Identifier):
                self._at = node.this.meta.get("start", self._at)
                self._emit("column", fixed=[node.name])
            case exp.Column() | exp.Dot():
                raise self._error('put a name with a dot in double quotes, as in "blood.pressure"')
            case exp.And() | exp.Or():
                self._fold(node.key, [*node.flatten(unnest=False)])
            case exp.Not() | exp.Neg():
                self._emit(node.key, node.this)
            case exp.Add() | exp.Sub() if isinstance(node.expression, exp.Interval):
                self._shift(node.this, node.expression, -1 if isinstance(node, exp.Sub) else 1)
            case exp.Binary() if type(node) in _ARITHMETIC:
                self._emit(_ARITHMETIC[type(node)], node.this, node.expression)
            case exp.Binary() if type(node) in _COMPARISONS:
                self._compare(_COMPARISONS[type(node)], node.this, node.expression)
            case exp.Between() if not node.args.get("symmetric"):
                self._compare(">=", node.this, node.args["low"])
                self._compare("<=", node.this, node.args["high"])
                self._emit("and", more=2)
            case exp.In() if node.expressions:
                self._in(node.this, node.expressions)
            case exp.Is() if isinstance(node.expression, exp.Null):
                self._emit("is null", node.this)
            case exp.Is() if isinstance(node.expression, exp.Boolean):
                self._emit("is", node.this, fixed=[node.expression.this])
            case exp.Like() | exp.ILike():
                self._like(node.this, self._text(node.expression))
            case exp.Case():
                self._case(node)
            case exp.Cast() if node.to.is_type("date"):
                self._date(node.this)
            case exp.Extract():
                self._emit("part", node.expression, fixed=[self._unit(node.this, DATE_PARTS)])
            case exp.Substring() if node.args.get("start"):
                self._substring(node.this, node.args["start"], node.args.get("length"))
            case exp.Anonymous():
                self._call(node.name.removeprefix(CALL), node.expressions)
            case exp.Cast():
                raise self._error("leave out the cast: a cell is a number or a text as needed")
            case _:
                raise self._error(
                    f"{node.key.upper()} is not allowed here. See docs/reference/tables.md"
                )
        if node.args.get("negate"):
            self._emit("not", more=1)

    def _compare(self, sign: str, left: exp.Expr, right: exp.Expr) -> None:
        if type(left) in _COMPARISONS or type(right) in _COMPARISONS:
            raise self._error("comparisons cannot be chained. Join them with AND, or use BETWEEN")
        if isinstance(left, exp.Null) or isinstance(right, exp.Null):
            raise self._error("a comparison with NULL is never true. Use IS NULL or IS NOT NULL")
        if sign not in ("=", "<>"):
            self._emit(sign, left, right)
            return
        if _is_constant(left):
            left, right = right, left
        self._in(left, [right])
        if sign == "<>":
            self._emit("not", more=1)

    def _in(self, subject: exp.Expr, items: Sequence[exp.Expr]) -> None:
        if all(map(_is_constant, items)):
            self.add(subject)
            self._emit("in", fixed=[*map(self._constant, items)], more=1)
        elif len(items) == 1:
            self._emit("=", subject, items[0])
        else:
            for item in items:
                self._in(subject, [item])
                if item is not items[0]:
                    self._emit("or", more=2)

    def _like(self, subject: exp.Expr, pattern: str) -> None:
        pattern = plain(pattern)
        if "%" in pattern[:-1] or "\\" in pattern or not 0 < len(pattern) < TEXT_LENGTH:
            raise self._error(
                f"LIKE takes a prefix of under {TEXT_LENGTH} characters, as in 'I63%'. The % comes "
                "only at the end, and _ stands for any one character"
            )
        self._emit("like", subject, fixed=[pattern])

    def _case(self, node: exp.Case) -> None:
        """From the last branch to the first, so that the stack stays short."""
        self.add(node.args.get("default") or exp.Null())
        for branch in reversed(node.args["ifs"]):
            if node.this is None:
                self.add(branch.this)
            else:
                self._compare("=", node.this, branch.this)
            self._emit("if", branch.args["true"], more=2)

    def _substring(self, subject: exp.Expr, start: exp.Expr, length: exp.Expr | None) -> None:
        first = self._whole(start, 1, TEXT_LENGTH)
        most = TEXT_LENGTH - first + 1
        count = most if length is None else self._whole(length, 1, most)
        self._emit("substr", subject, fixed=[first, count])

    def _date(self, node: exp.Expr) -> None:
        if _is_constant(node) and iso_day(str(self._constant(node))) is None:
            raise self._error(f"this is not a date. {_AS_DATE}")
        self._emit("date", node)

    def _shift(self, subject: exp.Expr, interval: exp.Interval, sign: int) -> None:
        if not (interval.unit and re.fullmatch(r"-?[0-9]{1,5}", interval.this.name)):
            raise self._error("write an interval as INTERVAL 30 DAY")
        unit = self._unit(interval.unit, DATE_UNITS)
        self._emit("shift", subject, fixed=[unit, sign * int(interval.this.name)])

    def _call(self, written: str, given: Sequence[exp.Expr]) -> None:
        name = _SYNONYMS.get(written.lower(), written.lower())
        match name, given:
            case "abs" | "ln" | "log10" | "log2" | "exp" | "sqrt" | "floor" | "ceil", [x]:
                self._emit(name, x)
            case "power", [x, exponent]:
                self._emit(name, x, exponent)
            case "round", [x, *digits] if len(digits) < 2:
                self._emit(name, x, fixed=[self._whole(digits[0], -9, 9) if digits else 0])
            case "coalesce" | "least" | "greatest", [_, _, *_]:
                self._fold(name, given)
            case "nullif", [x, other]:
                self.add(x)
                self._compare("=", x, other)
                self._emit("if", exp.Null(), more=2)
            case "upper" | "lower" | "trim", [text]:  # Case and spaces never count.
                self.add(text)
            case "left", [text, length]:
                self._substring(text, exp.Literal.number(1), length)
            case "substr", [text, start, *lengths] if len(lengths) < 2:
                self._substring(text, start, lengths[0] if lengths else None)
            case "starts_with", [text, prefix] if not {*self._text(prefix)} & {"%", "_"}:
                self._like(text, self._text(prefix) + "%")
            case "date", [date]:
                self._date(date)
            case "year" | "quarter" | "month" | "day", [date]:
                self._emit("part", date, fixed=[name])
            case "date_part", [part, date]:
                self._emit("part", date, fixed=[self._unit(part, DATE_PARTS)])
            case "date_diff", [end, start]:
                self._emit("boundaries", start, end, fixed=["day"])
            case "date_diff", [end, start, unit] if _is_unit(unit) and not _is_unit(end):
                self._emit("boundaries", start, end, fixed=[self._unit(unit, DATE_UNITS)])
            case "date_diff" | "timestampdiff", [unit, start, end]:
                operation = "boundaries" if name == "date_diff" else "elapsed"
                self._emit(operation, start, end, fixed=[self._unit(unit, DATE_UNITS)])
            case _:
                raise self._error(_call_problem(written[:30], name))

    def _constant(self, node: exp.Expr) -> Constant:
        self._at = node.meta.get("start", self._at)
        if isinstance(node, exp.Null):
            return None
        if isinstance(node, exp.Boolean):
            return bool(node.this)
        if isinstance(node, exp.Neg):
            return -self._number(node.this.name)
        if not node.is_string:
            return self._number(node.name)
        text = plain(node.name)
        if written_date(text) and iso_day(text) is None and not text.replace(".", "", 1).isdigit():
            raise self._error(f"this is not a date that every site reads alike. {_AS_DATE}")
        return node.name

    def _number(self, text: str) -> int | float:
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            raise self._error("this is not a number. Write one as in 1500 or 0.25") from None
        if not abs(number) <= LARGEST:
            raise self._error(f"a number may be at most {LARGEST:g}")
        return number

    def _whole(self, node: exp.Expr, low: int, high: int) -> int:
        number = self._constant(node) if _is_constant(node) else None
        if not isinstance(number, int) or not low <= number <= high:
            raise self._error(f"give a whole number from {low} to {high} here")
        return number

    def _text(self, node: exp.Expr) -> str:
        self._at = node.meta.get("start", self._at)
        if not node.is_string:
            raise self._error("give a fixed text in single quotes here, as in 'I63%'")
        return node.name

    def _unit(self, node: exp.Expr, allowed: Sequence[str]) -> str:
        if (unit := _unit_name(node)) not in allowed:
            raise self._error(f"{node.name[:30]!r} is not one of {', '.join(allowed)}. Use one")
        return unit


def _is_constant(node: exp.Expr) -> bool:
    if isinstance(node, exp.Neg):
        return isinstance(node.this, exp.Literal) and not node.this.is_string
    return isinstance(node, exp.Literal | exp.Null | exp.Boolean)


def _unit_name(node: exp.Expr) -> str:
    is_word = isinstance(node, exp.Literal | exp.Column | exp.Var | exp.Identifier)
    return node.name.lower().removesuffix("s") if is_word else ""


def _is_unit(node: exp.Expr) -> bool:
    return _unit_name(node) in DATE_UNITS


def _call_problem(written: str, name: str) -> str:
    if name in _USAGE:
        return f"write it as {name.upper()}({_USAGE[name]})"
    if name == "log":
        return "databases differ on the base of LOG. Use LN, LOG10 or LOG2"
    if guess := nearest(name, _USAGE):
        return (
            f"{written} is not an allowed function. Use {guess.upper()}, "
            "or see docs/reference/tables.md"
        )
    allowed = ", ".join(sorted(_USAGE)).upper()
    return f"{written} is not an allowed function. Use CASE, or one of {allowed}"
