"""The batches of a round of local steps, where no single example is clipped."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np

from blindsum_client.executors.interface import Request
from blindsum_common.arrays import Indices
from blindsum_common.hashing import digest
from blindsum_common.settings.job import JobSettings
from blindsum_common.settings.training import DEFAULT_BATCH_SIZE, Training

_TRIAL_STEPS = 3
# Streams of `round_seed`. A seeded job's model depends on these numbers.
FOR_TRAINING, FOR_MEASURING = 2, 3


def round_seed(seed: int, site: str, stream: int, round: int) -> int:
    """The seed of a site's shuffling and dropout in one round, where no secret one is needed."""
    return int.from_bytes(digest("shuffling", seed, site, stream, round)[:8], "little") >> 1


def batch_cuts(training: Training, count: int, *, no_lone_example: bool = False) -> range:
    """Where an epoch is cut into batches. A last batch of one can join the batch before it."""
    size = training.batch_size or DEFAULT_BATCH_SIZE
    return range(size, count - 1 if no_lone_example and size > 1 else count, size)


def shuffled_batches(indices: Indices, cuts: range, steps: int, seed: int) -> Iterator[Indices]:
    """The examples of each step: shuffled epochs, cut off after so many steps."""
    shuffler = np.random.default_rng(seed)
    epochs = (np.split(shuffler.permutation(indices), cuts) for _ in itertools.count())
    return itertools.islice(itertools.chain.from_iterable(epochs), steps)


class Pace:
    """Decides how many steps a round has, which is fewer than planned at a slow site."""

    def __init__(self, job: JobSettings) -> None:
        self._job = job
        self._step_seconds: float | None = None

    def steps(self, batches: int, request: Request, trial: Callable[[int], object]) -> int:
        """The steps of a round whose epochs have so many batches. They are fixed before it.

        Under privacy the speed is the declared one. Otherwise it is measured, at first on steps
        that `trial` takes and throws away.
        """
        training, seconds = self._job.training, self._job.training.round_seconds
        planned = training.local_steps or max(math.ceil(training.local_epochs * batches - 1e-9), 1)
        if seconds is None or planned == 1:
            return planned
        if self._job.privacy.enabled:
            examples = seconds * (request.examples_per_second or math.inf)
            return int(min(planned, max(examples / (training.batch_size or DEFAULT_BATCH_SIZE), 1)))
        if self._step_seconds is None:
            trial(1)  # The first step pays for imports and allocations.
            with self.timing(count := min(_TRIAL_STEPS, planned)):
                trial(count)
        return min(planned, max(1, int(seconds / (self._step_seconds or 1e-9))))

    @contextlib.contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        latest = (time.perf_counter() - start) / steps
        self._step_seconds = (latest + (self._step_seconds or latest)) / 2
