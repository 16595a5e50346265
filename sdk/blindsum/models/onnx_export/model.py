"""The exported model: its network, its outputs, and the contract that says how to call it."""

import json
import math
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from blindsum.models.fitted import FittedModel, NetworkModel, SurvivalModel
from blindsum.models.onnx_export.graph import NUMBER, OPSET, TEXT, TRUTH, Tensor
from blindsum.models.onnx_export.inputs import Inputs
from blindsum_common.algorithms.survival.risk import RiskModel
from blindsum_common.results.summary import Summary, epsilon_text
from blindsum_common.settings.data import data_of
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.text import aligned, listing

_TYPES: dict[int, str] = {NUMBER: "float64", TEXT: "string", TRUTH: "bool"}
_MISSING = (
    "Each input has one entry for each row. A missing number is NaN, and a missing text is empty "
    "or a marker such as NA. An unknown category counts as missing. In a text, letter case and "
    "stray spaces do not count, 1 is 1.0, and the decimal mark is a point."
)
_READABLE = (
    "false if a text has a spelling that only Blindsum can read, such as $1,200, 31/01/2020 or "
    "full-width letters; the row then has NaN, an empty text or false in the other outputs"
)


class _Output(NamedTuple):
    name: str
    tensor: Tensor
    kind: int
    holds: str
    width: int | None = None  # If it has several values for each row.


class Export(NamedTuple):
    """An ONNX model, and the contract that its metadata also hold."""

    model: onnx.ModelProto
    contract: dict[str, Any]

    def lines(self) -> list[str]:
        """Return the contract as text for a terminal."""
        lines = [f"Job {self.contract['job']}: {self.contract['privacy']}."]
        for part in "inputs", "outputs":
            rows = [[f"  {it['name']}", it["type"], it["holds"]] for it in self.contract[part]]
            lines += ["", f"{part.capitalize()}:", *aligned(rows)]
        return [*lines, "", _MISSING, f"The runtime must support ONNX opset {OPSET}."]


def to_onnx(fitted: FittedModel, summary: Summary, horizons: Sequence[float] = ()) -> Export:
    """Build the graph that gives `predict`'s numbers from a table's raw columns."""
    inputs, horizons = Inputs(fitted.schema), fitted.checked_horizons(horizons)
    contract: dict[str, Any] = {"job": summary.id, "privacy": _privacy(summary)}
    contract |= summary.model_dump(include={"epsilon", "delta", "unit"})
    if isinstance(fitted, NetworkModel):
        preprocessing = fitted.loaded.preprocessing
        outputs = [*_network_outputs(inputs, fitted)]
        contract |= {"weights": fitted.files[0].name, "target": preprocessing.task.target}
        if labels := [*preprocessing.task.outcome.groups]:
            contract |= {"classes": labels, "class_weights": preprocessing.class_weights}
    elif isinstance(fitted, SurvivalModel):
        outputs = [_risk_output(inputs, fitted.risk_model, horizons)]
        contract["horizons"] = horizons
    data = data_of(fitted.schema)
    if inputs.in_cohort:
        holds = f"whether the model was trained for such a row: {data.where}"
        outputs.append(_Output("in_cohort", inputs.in_cohort & inputs.readable, TRUTH, holds))
    outputs.append(_Output("readable", inputs.readable, TRUTH, _READABLE))
    outputs = [it._replace(name=_unused(it.name, inputs.names)) for it in outputs]
    contract |= {
        "inputs": inputs.contract,
        "missing": _MISSING,
        "data": data.model_dump(exclude_defaults=True),
        "outputs": [
            {"name": it.name, "type": _TYPES[it.kind], "holds": it.holds} for it in outputs
        ],
    }
    export = Export(inputs.graph.model([(it.tensor, _value_info(it)) for it in outputs]), contract)
    export.model.producer_name = "blindsum"
    export.model.producer_version = metadata.version("blindsum")
    export.model.doc_string = "\n".join(export.lines())
    texts = {key: it if isinstance(it, str) else json.dumps(it) for key, it in contract.items()}
    helper.set_model_props(export.model, texts)
    return export


def _privacy(summary: Summary) -> str:
    if summary.epsilon is None:
        return "trained without differential privacy"
    return (
        f"epsilon {epsilon_text(summary.epsilon)} and delta {summary.delta:g} for each "
        f"{summary.unit}, not counting any model that the job started from"
    )


def _unused(name: str, inputs: Sequence[str]) -> str:
    """An output's name, with underscores after it if a column has that name."""
    while name in inputs:
        name += "_"
    return name


def _value_info(output: _Output) -> onnx.ValueInfoProto:
    shape: list[str | int] = ["rows"] if output.width is None else ["rows", output.width]
    return helper.make_tensor_value_info(output.name, output.kind, shape, output.holds)


def _features(inputs: Inputs, preprocessing: Preprocessing) -> Tensor:
    """Compute `Preprocessing.features`."""
    centres = np.array([it.centre for it in preprocessing.inputs])
    scales = np.array([it.scale for it in preprocessing.inputs])
    parts, start = [], 0
    for values, column in zip(inputs.columns, preprocessing.task.columns.values(), strict=True):
        is_missing = values.is_nan()
        if choices := len(column.groups):
            slots = is_missing.choose(choices, values).as_column()
            parts.append(slots.equals(np.arange(choices + 1.0)).as_number())
        else:
            numbers = values.clip(*column.bounds)
            numbers = _signed_log1p(numbers) if column.scale else numbers
            parts.append(is_missing.choose(float(centres[start]), numbers).as_column())
            parts.append(is_missing.as_number().as_column())
        start += max(choices, 1) + 1
    scaled = (inputs.graph.side_by_side(parts) - centres) * scales
    limited = scaled.clip(-preprocessing.limit, preprocessing.limit)
    return limited.apply("Cast", to=TensorProto.FLOAT).as_number()


def _signed_log1p(x: Tensor) -> Tensor:
    """ONNX has no log1p, so the quotient corrects for the rounding of 1 + |x|."""
    rounded = abs(x) + 1
    return rounded.equals(1).choose(x, rounded.apply("Log") * (x / (rounded - 1)))


def _network_outputs(inputs: Inputs, fitted: NetworkModel) -> Iterator[_Output]:
    preprocessing, tensors = fitted.loaded.preprocessing, fitted.loaded.tensors
    outputs, readable = _features(inputs, preprocessing), inputs.readable
    for layer in range(0, len(tensors), 2):
        weight, bias = (tensors[f"{layer}.{it}"].astype(np.float64) for it in ("weight", "bias"))
        outputs = (outputs.apply("Relu") if layer else outputs).apply(
            "Gemm", weight, bias, transB=1
        )
    outputs = outputs * np.full(len(bias), preprocessing.output_scale)
    outputs += np.array(preprocessing.output_centre)
    outcome = preprocessing.task.outcome
    if not (labels := [*outcome.groups]):
        numbers = readable.choose(outputs.column(0).clip(*outcome.bounds), math.nan)
        yield _Output("prediction", numbers, NUMBER, f"the predicted {preprocessing.task.target}")
        return
    logits = outputs * np.array([0.0, 1.0]) if len(labels) == 2 else outputs
    weighted = logits + np.log(preprocessing.class_weights or [1.0])
    chosen = weighted.apply("ArgMax", axis=1, keepdims=0).as_number()
    label = readable.choose(chosen, -1).entry_of(np.array([*labels, ""]))
    weighing = ", once the class weights are applied" if preprocessing.class_weights else ""
    yield _Output("prediction", label, TEXT, f"the likeliest class{weighing}")
    shares = readable.as_column().choose(logits.apply("Softmax", axis=1), math.nan)
    holds = f"a column for each class: {listing(labels, 20)}"
    yield _Output("probabilities", shares, NUMBER, holds, len(labels))


def _risk_output(inputs: Inputs, model: RiskModel, horizons: Sequence[float]) -> _Output:
    """Compute `RiskModel.risk`."""
    graph, columns = inputs.graph, [*model.task.columns.values()]
    predictor, unknown = (
        graph.tensor(0),
        [~inputs.readable, *(it.is_nan() for it in inputs.columns)],
    )
    for term in model.task.terms.list:
        values = inputs.columns[term.place]
        if term.category is None:
            covariate = values.clip(*columns[term.place].bounds)
        else:
            covariate = values.equals(term.category).as_number()
        if (coefficient := model.coefficients[term.name]) is None:
            unknown.append(~covariate.equals(0))
        else:
            predictor += (covariate - model.centres[term.name]) * coefficient
    baseline = np.interp(horizons, model.times, model.cumulative_hazards)
    survival = (-predictor.apply("Exp").as_column() * baseline).apply("Exp")
    risk = graph.any_of(unknown).as_column().choose(math.nan, -survival + 1)
    times = listing([f"{it:g}" for it in horizons], 20)
    holds = (
        f"the chance of the event, with a column for each horizon: {times}; NaN for a row that "
        "lacks a value, or whose category has no estimate"
    )
    return _Output("risk", risk, NUMBER, holds, len(horizons))
