"""The faults of one run: which they are, when they strike, and when each has healed."""

import math
import random
from collections import Counter

from deterministic.invariants import COORDINATOR
from deterministic.loop import CURRENT, Killed

# How often each is drawn. Each is a method of `Faults`.
KINDS = {
    "cut": 4,
    "kill": 5,
    "stop": 2,
    "freeze": 3,
    "kill_in_write": 4,
    "fail_writes": 3,
    "crash_worker": 1,
    "change_data": 1,
    "take_over": 1.5,
    "damage_checkpoint": 1,
    "revoke": 1,
    "cancel": 0.5,
}


class Faults:
    """Strikes at chosen counts of events, so that every step of a sum is as likely as any other."""

    def __init__(self, world, calm_events):
        self.events = 0
        self.struck = Counter()
        self.healed_at = 0.0
        self.stopped = False
        self._world = world
        self._random = chooser = random.Random(f"faults {world.seed}")
        self._due = []
        for _ in range(chooser.choice([1, 2, 3, 3, 4, 6]) if calm_events else 0):
            # Some come in bursts, to strike during the recovery from another.
            burst = self._due and chooser.random() < 0.4
            after = self._due[-1][0] if burst else 0
            at = after + chooser.randint(1, 30 if burst else calm_events)
            self._due.append((at, chooser.choices([*KINDS], [*KINDS.values()])[0]))
        self._due.sort(reverse=True)
        self.planned = {kind for _, kind in self._due}
        self._writes_left = {}  # Until a process dies, by its name.
        self._full_until = {}
        self.doomed_workers = set()

    def tick(self):
        self.events += 1
        while self._due and self._due[-1][0] <= self.events and not self.stopped:
            self._world.loop.outside(0, self._strike, self._due.pop()[1])

    def before_write(self, tear=lambda: None):
        """Return whether a write fails. The process may die in its place."""
        if not (process := CURRENT.get()):
            return False
        self._count_write(process, tear)
        return self._world.loop.now < self._full_until.get(process.name, -math.inf)

    def after_write(self):
        if process := CURRENT.get():
            self._count_write(process, lambda: None)
            self.tick()

    def cut(self):
        self._world.cut(self._site())

    def kill(self):
        self._world.kill(self._anyone(), self._outage())

    def stop(self):
        self._world.stop(self._anyone(), self._outage())

    def freeze(self):
        process = self._world.processes[self._anyone()]
        process.frozen = True
        self._world.loop.outside(self._outage(), process.thaw)

    def kill_in_write(self):
        self._writes_left[self._anyone()] = self._random.randint(1, 5)

    def fail_writes(self):
        self._full_until[self._anyone()] = self._world.loop.now + self._outage()

    def crash_worker(self):
        self.doomed_workers.add(self._site())

    def change_data(self):
        self._world.export(self._site(), self._outage())

    def take_over(self):
        self._world.take_over(self._outage())

    def damage_checkpoint(self):
        if not self.struck["damage_checkpoint"]:
            self._world.kill(COORDINATOR, self._outage())
            self._world.damage_last_checkpoint()

    def revoke(self):
        self._world.revoke(self._site(), self._outage())

    def cancel(self):
        self._world.cancel()

    def _strike(self, kind):
        self._world.say(f"fault: {kind}")
        getattr(self, kind)()
        self.struck[kind] += 1

    def _count_write(self, process, tear):
        if process.dead:
            raise Killed
        if process.name in self._writes_left and not (process.deposed or self.stopped):
            self._writes_left[process.name] -= 1
            if not self._writes_left[process.name]:
                del self._writes_left[process.name]
                tear()
                self._world.kill(process.name, self._outage())
                raise Killed

    def _site(self):
        return self._random.choice([*self._world.scenario.sites])

    def _anyone(self):
        return COORDINATOR if self._random.random() < 0.45 else self._site()

    def _outage(self):
        """Draw a length of time, on either side of the coordinator's deadlines."""
        seconds = 10 ** self._random.uniform(-2.3, 0.7)
        self.healed_at = max(self.healed_at, self._world.loop.now + seconds)
        return seconds
