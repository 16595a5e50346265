"""Results folders with random weights, and calling an exported model as a hospital would."""

import numpy as np
import onnxruntime
import safetensors.numpy

from blindsum_common.job.spec import Job
from blindsum_common.results import summary
from blindsum_common.results.evidence import Evidence
from blindsum_common.tabular.network import initial_tensors
from blindsum_common.tabular.preprocessing import Preprocessing


def write_job(folder, task, data=None):
    """The files that say how a model was trained. Returns the job."""
    job = Job.model_validate({"name": "n", "dataset": "d", "task": task, "data": data or {}})
    (folder / "model").mkdir(parents=True)
    facts = dict.fromkeys(["name", "submitter", "submitted", "algorithm", "protocol"], "")
    facts |= {"id": "n-7", "unit": "record", "epsilon": 1.501, "delta": 1e-6, "rounds_planned": 1}
    (folder / summary.SUMMARY_FILE).write_text(summary.Summary(**facts).model_dump_json())
    evidence = Evidence(
        job=job.model_dump(mode="json", exclude_unset=True),
        code_hash=None,
        weights=0,
        coordinator=summary.Organisation(name="", country=""),
        downloads=[],
        audit_head={},
    )
    (folder / summary.EVIDENCE_FILE).write_text(evidence.model_dump_json())
    return job


def random_results(folder, columns, data=None, **task):
    """A table job's results, in which every input counts."""
    outcome = {} if "min" in task else {"classes": ["well", "ill"]}
    job = write_job(folder, {"target": "outcome", "columns": columns, **outcome, **task}, data)
    scaling = Preprocessing.from_statistics(job.task, None, 0.0)
    inputs = [it.model_copy(update={"scale": it.scale or 0.7}) for it in scaling.inputs]
    scaling = scaling.model_copy(update={"data": job.data, "inputs": inputs})
    (folder / summary.PREPROCESSING_FILE).write_text(scaling.model_dump_json(), "utf-8")
    random = np.random.default_rng(0)
    for name in summary.MODEL_FILE, summary.BEST_FILE:
        tensors = initial_tensors(job.task, 0).items()
        drawn = {key: random.standard_normal(it.shape, np.float32) / 2 for key, it in tensors}
        safetensors.numpy.save_file(drawn, folder / name)
    return folder


def serve(model, rows):
    """Run an ONNX model on rows of cells, which are texts by column. Returns outputs by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    feed = {
        it.name: np.array([row[it.name] for row in rows], object)
        if it.type == "tensor(string)"
        else np.array([float(row[it.name] or "nan") for row in rows])
        for it in session.get_inputs()
    }
    names = [it.name for it in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))
