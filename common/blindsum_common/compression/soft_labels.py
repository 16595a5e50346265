"""Distillation as a job like any other, whose only weights are the public set's soft labels.

The network's first weights and the public set are frozen tensors, so they travel once.
"""

from typing import Final

from blindsum_common.errors import InputError
from blindsum_common.model.manifest import Manifest, TensorInfo

# No parameter's name starts with a dot.
INPUTS: Final = ".public_inputs"
LABELS: Final = ".soft_labels"


def distill_manifest(network: Manifest, inputs: TensorInfo, classes: int) -> Manifest:
    """Return a distill job's manifest: the frozen network, the public inputs and soft labels."""
    frozen = (info.model_copy(update={"role": "frozen"}) for info in network.tensors)
    shape = (inputs.shape[0], classes)
    labels = TensorInfo(name=LABELS, shape=shape, dtype="float32", role="weight")
    return Manifest(tensors=(*frozen, inputs, labels))


def parse_distill_manifest(manifest: Manifest) -> tuple[TensorInfo, int]:
    """Return the public inputs and the number of classes that were given to `distill_manifest`.

    Raises InputError if the manifest is not that of a distill job.
    """
    match manifest.tensors[-2:]:
        case (inputs, labels) if (
            (inputs.name, inputs.role, labels.name) == (INPUTS, "frozen", LABELS)
            and manifest.of("weight", "buffer", "local") == [labels]
            and len(labels.shape) == 2
            and inputs.shape[:1] == labels.shape[:1]
        ):
            return inputs, labels.shape[1]
    raise InputError("The manifest of a distill job must end with its public set and soft labels.")


def network_size(manifest: Manifest) -> int:
    """Count the values of the network in a distill job's manifest."""
    return sum(info.size for info in manifest.tensors[:-2])
