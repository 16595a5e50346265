"""Building YOLO26 for a job's classes, from the architecture file that Ultralytics installs."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from blindsum_client.executors.pytorch.yolo.library import ultralytics
from blindsum_common.tasks.yolo import YoloTask

# The last layer of the finest class branch. Its shape is [classes, the branch's width, 1, 1].
_CLASS_OUTPUT = "model.23.cv3.0.2.weight"
# Ultralytics widens the class branches with the number of classes, up to this many.
_WIDEST = 100


def build_detector(spec: YoloTask, shapes: Mapping[str, Sequence[int]]) -> Any:
    """Build a `DetectionModel` whose class branches are as wide as in `shapes`, if it has them.

    So weights that were trained for 80 classes keep all but the last layer of those branches.
    """
    utils, count = ultralytics("utils"), len(spec.classes)
    # By its full path: given a name, Ultralytics would look in the working directory first.
    layout = utils.YAML.load(utils.ROOT / "cfg" / "models" / "26" / "yolo26.yaml")
    layout |= {"scale": spec.model[-1], "yaml_file": f"{spec.model}.yaml"}
    given = shapes.get(_CLASS_OUTPUT, ())
    width = min(max(given[1] if len(given) > 1 else count, 1), _WIDEST)
    model = ultralytics("nn.tasks").DetectionModel(layout, nc=width, verbose=False)

    head = model.model[-1]
    for branch in (*head.cv3, *head.one2one_cv3):
        branch[-1] = nn.Conv2d(branch[-1].in_channels, count, 1)
    head.no += count - head.nc
    head.nc = model.nc = model.yaml["nc"] = count
    head.bias_init()
    model.names = dict(enumerate(spec.classes))
    model.args = ultralytics("cfg").get_cfg()
    return model


def class_outputs(model: Any) -> set[str]:
    """The names of the tensors that have a row for each class."""
    head = model.model[-1]
    last = {id(it) for branch in (*head.cv3, *head.one2one_cv3) for it in branch[-1].parameters()}
    return {name for name, tensor in model.named_parameters() if id(tensor) in last}
