"""Building an ONNX graph by writing arithmetic, as one would on NumPy arrays."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from blindsum_common.arrays import Array

# The first that has regular expressions, and the file format that goes with it.
OPSET, _IR_VERSION = 20, 9
NUMBER, TEXT, TRUTH = TensorProto.DOUBLE, TensorProto.STRING, TensorProto.BOOL

# A Python int or float stands for a float64. Integers are given as NumPy arrays.
Operand: TypeAlias = "Tensor | Array | float | bool | str"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Its first axis has an entry for each row, or one for all."""

    graph: "Graph"
    name: str

    def apply(self, operation: str, *others: Operand, **attributes: Any) -> "Tensor":
        """Apply an ONNX operator, with this tensor as its first input."""
        return self.graph.node(operation, self, *others, **attributes)

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.apply("Div", other)

    def __floordiv__(self, other: Operand) -> "Tensor":
        return (self / other).apply("Floor")

    def __mod__(self, other: Operand) -> "Tensor":
        return self - self // other * other

    def __neg__(self) -> "Tensor":
        return self.apply("Neg")

    def __abs__(self) -> "Tensor":
        return self.apply("Abs")

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("Less", other)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("Greater", other)

    def __le__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("LessOrEqual", other)

    def __ge__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("GreaterOrEqual", other)

    def __and__(self, other: Operand) -> "Tensor":
        return self.apply("And", other)

    def __or__(self, other: Operand) -> "Tensor":
        return self.apply("Or", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")

    def equals(self, other: Operand) -> "Tensor":
        return self.apply("Equal", other)

    def is_nan(self) -> "Tensor":
        return self.apply("IsNaN")

    def matches(self, pattern: str) -> "Tensor":
        """Which texts match an RE2 pattern as a whole, in any letter case."""
        return self.apply("RegexFullMatch", pattern=f"(?is){pattern}")

    def choose(self, then: Operand, otherwise: Operand) -> "Tensor":
        """Numbers or texts: `then` where this condition holds, and `otherwise` elsewhere."""
        return self.apply("Where", then, otherwise)

    def as_number(self) -> "Tensor":
        return self.apply("Cast", to=NUMBER)

    def clip(self, low: float, high: float) -> "Tensor":
        """Limit numbers to a range. NaN stays NaN, which ONNX's Clip does not promise."""
        return (self < low).choose(low, (self > high).choose(high, self))

    def truncated(self) -> "Tensor":
        return (self < 0).choose(self.apply("Ceil"), self.apply("Floor"))

    def entry_of(self, table: Array) -> "Tensor":
        """The entries of a table at these places. A place of -1 gives the last."""
        return self.graph.node("Gather", table, self.apply("Cast", to=TensorProto.INT64))

    def as_column(self) -> "Tensor":
        """Turn [rows] into [rows, 1]."""
        return self.apply("Unsqueeze", np.array([1]))

    def column(self, place: int) -> "Tensor":
        """Take [rows] out of [rows, columns]."""
        return self.apply("Gather", np.array(place), axis=1)

    def row_sums(self) -> "Tensor":
        return self.apply("ReduceSum", np.array([1]), keepdims=0)


class Graph:
    """The nodes of a model. Equal nodes are made once, and those that nothing uses are dropped."""

    def __init__(self, reserved: Iterable[str]) -> None:
        """`reserved` are the names that inputs will have."""
        self._prefix = "_" * (
            1 + max((len(it) - len(it.lstrip("_")) for it in reserved), default=0)
        )
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: dict[object, onnx.NodeProto] = {}
        self._constants: dict[object, TensorProto] = {}

    def input(self, name: str, kind: int, description: str) -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, kind, ["rows"], description))
        return Tensor(self, name)

    def tensor(self, value: Operand) -> Tensor:
        """A tensor as it is, or a constant."""
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, np.ndarray):
            value = np.array([value], None if isinstance(value, bool | str) else np.float64)
        key = value.dtype.str, value.shape, value.tobytes()
        if key not in self._constants:
            stored = value.astype(object) if value.dtype.kind == "U" else value
            name = f"{self._prefix}constant{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(stored, name)
        return Tensor(self, self._constants[key].name)

    def node(self, operation: str, *operands: Operand, **attributes: Any) -> Tensor:
        names = [self.tensor(it).name for it in operands]
        key = operation, *names, *attributes.items()
        if key not in self._nodes:
            name = f"{self._prefix}{operation}{len(self._nodes)}"
            self._nodes[key] = helper.make_node(operation, names, [name], **attributes)
        return Tensor(self, self._nodes[key].output[0])

    def any_of(self, conditions: Iterable[Tensor]) -> Tensor:
        return functools.reduce(operator.or_, conditions, self.tensor(False))

    def side_by_side(self, matrices: Sequence[Tensor]) -> Tensor:
        return self.node("Concat", *matrices, axis=1)

    def model(self, outputs: Sequence[tuple[Tensor, onnx.ValueInfoProto]]) -> onnx.ModelProto:
        """Return the model whose outputs are these tensors, each with its name and type."""
        nodes = [helper.make_node("Identity", [it.name], [info.name]) for it, info in outputs]
        needed = {it.name for it, _ in outputs}
        for node in reversed(self._nodes.values()):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        constants = [it for it in self._constants.values() if it.name in needed]
        described = [info for _, info in outputs]
        graph = helper.make_graph(nodes[::-1], "blindsum", self._inputs, described, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
