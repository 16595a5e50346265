"""The files in which a trained model is handed over."""

import safetensors.numpy

from blindsum_common.algorithms.base import Saved
from blindsum_common.algorithms.training.state import TrainingState
from blindsum_common.compression import soft_labels
from blindsum_common.model.manifest import Manifest
from blindsum_common.model.state_dict import read_fixed, state_dict
from blindsum_common.results.summary import (
    BEST_FILE,
    MODEL_FILE,
    PREPROCESSING_FILE,
    SOFT_LABELS_FILE,
)
from blindsum_common.settings.job import JobSettings
from blindsum_common.tabular.preprocessing import Preprocessing
from blindsum_common.tasks.table import TableTask

MODEL_FILES = MODEL_FILE, BEST_FILE, SOFT_LABELS_FILE, PREPROCESSING_FILE


def model_files(job: JobSettings, manifest: Manifest, saved: Saved) -> dict[str, bytes]:
    """The last and the best model as state dicts, and a table model's preprocessing."""
    last = TrainingState.from_snapshot(saved.latest, manifest)
    models = {MODEL_FILE: last}
    if manifest.tensors[-1].name == soft_labels.LABELS:
        models = {SOFT_LABELS_FILE: last}
    elif saved.best:
        models[BEST_FILE] = TrainingState.from_snapshot(saved.best, manifest)
    fixed = {} if saved.frozen is None else read_fixed(manifest, saved.frozen.tobytes())
    files = {
        path: safetensors.numpy.save(state_dict(state.result(), fixed), {"format": "pt"})
        for path, state in models.items()
    }
    if isinstance(job.task, TableTask) and (moments := last.statistics) is not None:
        preprocessing = Preprocessing.from_statistics(job.task, moments[1:], float(moments[0]))
        for_training = {"task": {"max_unknown", "rarest_share", "class_weights", "start"}}
        preprocessing = preprocessing.model_copy(update={"data": job.data})
        text = preprocessing.model_dump_json(indent=2, exclude=for_training)
        files[PREPROCESSING_FILE] = text.encode()
    return files
