"""How many local steps a site can take in `training.round_seconds`."""

import contextlib
import time
from collections.abc import Callable, Iterator

_TRIAL_STEPS = 3


class Pace:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._step_seconds: float | None = None

    def steps(self, planned: int, rehearse: Callable[[int], object]) -> int:
        """Fixed before the round. `rehearse` takes steps whose result is thrown away."""
        if self._seconds is None or planned <= 1:
            return planned
        if self._step_seconds is None:
            rehearse(1)  # The first step pays for imports and allocations.
            trial = min(_TRIAL_STEPS, planned)
            with self.timing(trial):
                rehearse(trial)
        return min(planned, max(1, int(self._seconds / (self._step_seconds or 1e-9))))

    @contextlib.contextmanager
    def timing(self, steps: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if steps:
            latest = (time.perf_counter() - start) / steps
            self._step_seconds = (latest + (self._step_seconds or latest)) / 2
