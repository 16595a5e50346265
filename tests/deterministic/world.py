"""One run: the real coordinator and sites, and what an operating system would do for them."""

import asyncio
import contextlib
import gc
import io
import os
import random

import pytest

from blindsum.simulation.federation import ANALYST, enrol
from blindsum.simulation.inline import InlineWorker
from blindsum_client.daemon.site import Site
from blindsum_client.executors.interface import WorkError
from blindsum_common.errors import StorageError
from blindsum_common.runtime.log import make_log
from blindsum_common.runtime.signals import wait_for_event
from blindsum_server.coordinator import Coordinator
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store
from deterministic import ending, seams
from deterministic.faults import Faults
from deterministic.invariants import COORDINATOR, Checker
from deterministic.loop import Killed, Process, VirtualLoop
from deterministic.network import Stream


class SlowWorker(InlineWorker):
    """The real executor, whose calls take virtual time, and which can crash."""

    def __init__(self, world, setup):
        super().__init__(setup)
        self._world = world

    async def prepare(self):
        """Read the table as a site does, or to save time take what the undisturbed run read."""
        await self._work()
        world, prepared = self._world, self._world.scenario.prepared
        if world.reads_tables:
            found = await super().prepare()
            if not world.scenario.calm:
                prepared[self._site] = self._executor, found
            return found
        self._executor, found = prepared[self._site]
        self._executor.inputs.clear()
        return found

    async def compute(self, inputs, request, length):
        await self._work()
        self._world.checker.computed(self._site, len(self._executor.table.rows))
        return await super().compute(inputs, request, length)

    async def _work(self):
        await asyncio.sleep(self._world.delay())
        if self._site in (doomed := self._world.faults.doomed_workers):
            doomed.remove(self._site)
            raise WorkError("crash", "The worker ended with status -9.")


class World:
    """Runs one scenario under the faults of one seed. With no `calm_events` there are none."""

    def __init__(self, scenario, seed, calm_events):
        self.scenario, self.seed = scenario, seed
        self.processes, self.engines = {}, []
        self.output = io.StringIO()
        self._random = random.Random(f"delays {seed}")
        self._typical_delay = self._random.choice([0.001, 0.005, 0.02]) if calm_events else 0.001
        self._streams = []
        scenario.reset()
        self.loop = VirtualLoop(self.delay)
        self.checker = Checker(scenario, self.loop)
        self.faults = Faults(self, calm_events)
        self.reads_tables = "change_data" in self.faults.planned or seed % 10 == 0

    def run(self):
        """Run the job to its end. `checker` then has the verdict."""
        self.loop.set_exception_handler(self._unhandled)
        gc.disable()  # It would finalise generators at times that no seed decides.
        with pytest.MonkeyPatch.context() as patch:
            seams.install(patch, self)
            try:
                for name in (COORDINATOR, *self.scenario.sites):
                    self._start(name)
                self.loop.run_until_complete(ending.judge(self))
            finally:
                patch.setattr(Coordinator, "start", lambda _: None)
                self._dismantle()
        return self

    def delay(self):
        return self._random.expovariate(1 / self._typical_delay)

    def time_to_notice(self):
        return self.delay() if self._random.random() < 0.8 else self._random.uniform(0, 3)

    def say(self, text):
        self.checker.note(text)
        self.output.write(f"--- {self.loop.now:.4f} {text}\n")

    def cut(self, name):
        self.say(f"{name} is cut off")
        for stream in self._streams:
            if self.processes[name] in stream.ends:
                stream.cut()

    def kill(self, name, outage):
        if not (process := self.processes[name]).dead:
            self.say(f"{name} ends, for {outage:.3f} s")
            process.dead = True
            self.cut(name)
            self.loop.outside(outage, self._start, name)

    def stop(self, name, outage):
        """Stop a process as SIGTERM does."""
        process = self.processes[name]
        process.outage = outage
        process.soon(process.stopping.set)

    def take_over(self, outage):
        """Freeze the coordinator, start a standby, and let the first wake without its database."""
        if not (old := self.processes[COORDINATOR]).dead:
            old.frozen = old.deposed = True
            self.cut(COORDINATOR)
            self._start(COORDINATOR)
            self.loop.outside(outage, old.thaw)
            self.loop.outside(outage + 0.5, old.soon, old.stopping.set)

    def damage_last_checkpoint(self):
        summary = self.checker.summary
        if summary and not ending.has_ended(summary) and len(self.checker.checkpoints) > 1:
            last = self.checker.checkpoints[-1]["file"]["name"]
            path = self.scenario.server.jobs / summary["id"] / last
            path.write_bytes(path.read_bytes()[:-1])
            self.checker.damaged_last_checkpoint()

    def export(self, name, outage):
        """Restart a site while its table is away. If it has accepted, a longer one comes back."""
        path = self.scenario.tables[name]
        if path.exists():
            text = path.read_text()
            if self.checker.summary and name in self.checker.summary["accepted"]:
                text += text.splitlines(keepends=True)[-1]
            path.unlink()
            self.kill(name, self.delay())
            self.loop.outside(outage, self._write_table, path, text)

    def revoke(self, name, outage):
        """Revoke a site, and invite it again later."""
        self.engines.append(engine := open_store(self.scenario.server))
        registry = Registry(self.scenario.server, engine)
        if name in {member.name for member in registry.sites()}:
            registry.revoke(name)
            self.cut(name)
            server = self.processes[COORDINATOR]
            server.soon(self._expel, server, name)
            folder = self.scenario.sites[name].path
            self.loop.outside(outage, enrol, registry, folder, name, "site")

    def cancel(self):
        async def cancel(server):
            if server.coordinator and self.checker.summary:
                with contextlib.suppress(StorageError):
                    await server.coordinator.cancel(self.checker.summary["id"], ANALYST)
                    ended = ending.has_ended(self.checker.summary)
                    self.checker.require(ended, "a cancellation was confirmed, and not stored")

        server = self.processes[COORDINATOR]
        server.spawn(cancel(server))

    def _write_table(self, path, text):
        path.write_text(text)
        os.utime(path, (seams.EPOCH + self.loop.now,) * 2)

    def _expel(self, server, name):
        if server.coordinator:
            with contextlib.suppress(StorageError):
                server.coordinator.expel_if_revoked(name)

    def _start(self, name):
        process = self.processes[name] = Process(self.loop, name)
        process.coordinator, process.stopping, process.outage = None, asyncio.Event(), 0.5
        process.spawn(self._live(process))

    async def _live(self, process):
        """Run a process, and start it again when it exits, as a service manager would."""
        self.say(f"{process.name} starts")
        await asyncio.sleep(self.delay())
        log = make_log(self.output).bind(at=process.name)
        with contextlib.suppress(StorageError):
            await (self._lead if process.name == COORDINATOR else self._take_part)(process, log)
        if self.processes[process.name] is process:
            self.kill(process.name, process.outage)
        process.dead = True

    async def _lead(self, process, log):
        scenario = self.scenario
        coordinator = Coordinator(scenario.server, log)
        try:
            process.coordinator = coordinator
            coordinator.start()
            if not self.checker.summary:
                study = coordinator.parse(ANALYST, scenario.package)
                await coordinator.submit(study, scenario.weights)
            while not await wait_for_event(process.stopping, 5):
                coordinator.review()
        finally:
            process.coordinator = None
            if not process.dead:
                await coordinator.close()

    async def _take_part(self, process, log):
        site = Site(self.scenario.sites[process.name], lambda it: SlowWorker(self, it), log)
        dialling = asyncio.create_task(self._dial(process, site))
        await process.stopping.wait()
        site.say_goodbye()
        await asyncio.sleep(self.delay())
        dialling.cancel()
        await asyncio.wait([dialling])
        await site.close()

    async def _dial(self, process, site):
        pause = 0.1

        def connected():
            nonlocal pause
            pause = 0.1

        while True:
            server = self.processes.get(COORDINATOR)
            if server and server.coordinator and not server.dead:
                self._streams.append(stream := Stream(self, process, server))
                try:
                    await site.converse(stream.exchange, connected)
                except (ConnectionError, StorageError):
                    pass
                finally:
                    stream.cut()
            await asyncio.sleep(pause * self._random.uniform(0.5, 1))
            pause = min(2 * pause, 2)

    def _unhandled(self, loop, context):
        if not isinstance(error := context.get("exception"), Killed):
            self.checker.require(
                False, "an error was not handled", ending.described(context, error)
            )

    def _dismantle(self):
        """Let every task unwind, now that nothing that it does is judged."""
        self.loop.set_exception_handler(lambda *_: None)
        self.checker.require = self.checker.note = lambda *_: None
        self.log = self.output.getvalue()
        self.faults.stopped = True
        self.loop.unwind()
        self.checker.close()
        for engine in self.engines:
            engine.dispose()
        self.loop.close()
        gc.enable()
