"""A job's privacy cost. Sites work it out for themselves, and the coordinator never does."""

from blindsum_common.job.kinds import queries_of
from blindsum_common.privacy.calibration import Calibration, calibrate
from blindsum_common.settings.job import JobSettings


def calibration_of(job: JobSettings) -> Calibration:
    """The cost of a job that has differential privacy, and the noise of each of its queries."""
    return calibrate(job, [*queries_of(job).values()])
