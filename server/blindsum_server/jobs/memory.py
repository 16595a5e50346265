"""How much memory the coordinator sets aside for a job."""

from blindsum_common.job.study import Study

# In copies of the model as float32. Plain averaging was measured at 3.5. The two moments of a
# server optimiser and the average of the weights are float64, and a step holds old and new.
PEAK_COPIES = 4 + 3 * 2 * 2
# The libraries, the uploads in flight, and a health probe beside them.
BASE_GB = 0.5


def model_gb(study: Study) -> float:
    """Return the size of a job's model as float32."""
    return 4e-9 * sum(tensor.size for tensor in study.manifest.tensors)


def room_for_models(memory_gb: float) -> float:
    """Return how large the active jobs' models may be together, in gigabytes as float32."""
    return (memory_gb - BASE_GB) / PEAK_COPIES
