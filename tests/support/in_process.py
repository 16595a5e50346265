"""The real coordinator and sites in one process, with a hand on every frame between them."""

import asyncio
import contextlib
import io
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import safetensors.numpy

from blindsum.simulation.federation import ANALYST, SimulatedFederation
from blindsum.simulation.inline import InlineWorker
from blindsum_client.daemon.site import Site
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE
from blindsum_common.runtime.log import make_log
from blindsum_common.transport.link import unpack
from blindsum_server.coordinator import Coordinator


class Federation:
    """`upward` and `downward` see (site, frame), may change it, and may return an awaitable."""

    def __init__(self, job, sites, overrides=None, *, phase_seconds=None):
        root = Path(tempfile.mkdtemp(dir=job.parent))
        self.simulated = SimulatedFederation(root, load_job(job, overrides), job.parent, sites)
        self.folders = self.simulated.sites
        self.timers = phase_seconds is not None
        if self.timers:
            server = self.simulated.server
            short = {"phase_seconds": phase_seconds, "reconnect_seconds": phase_seconds}
            server.settings = server.settings.model_copy(update=short)
        self.upward = self.downward = lambda site, frame: None
        self.received = defaultdict(list)
        self.logs = defaultdict(io.StringIO)
        self.sites = {}

    def run(self):
        """Run the job to its end, and return its summary."""

        async def whole():
            async with self.running():
                return await self.until_ended(await self.submit())

        return asyncio.run(whole())

    @contextlib.asynccontextmanager
    async def running(self):
        self.start_coordinator()
        for name in self.folders:
            self.start_site(name)
        try:
            yield self
        finally:
            await asyncio.sleep(0.05)  # For the sites to hear that the job is over.
            for name in list(self.sites):
                await self.stop_site(name)
            await self.coordinator.close()

    def start_coordinator(self):
        log = make_log(self.logs["coordinator"])
        self.coordinator = Coordinator(self.simulated.server, log, timers=self.timers)
        self.coordinator.start()

    def start_site(self, name):
        site = Site(self.folders[name], InlineWorker, make_log(self.logs[name]), timers=False)

        async def tapped(frames, hook, keep):
            async for frame in unpack(frames):
                if (pause := hook(name, frame)) is not None:
                    await pause
                keep.append(frame)
                yield frame

        def exchange(outgoing):
            upward = tapped(outgoing, lambda *a: self.upward(*a), self.received[name])
            downward = self.coordinator.sessions.converse(name, upward)
            return tapped(downward, lambda *a: self.downward(*a), [])

        async def dial():
            while True:
                with contextlib.suppress(ConnectionError):
                    await site.converse(exchange, lambda: None)
                await asyncio.sleep(0.01)

        self.sites[name] = site, asyncio.create_task(dial())

    async def stop_site(self, name):
        site, dialling = self.sites.pop(name)
        dialling.cancel()
        await site.close()

    async def submit(self):
        weights = self.simulated.root / "weights"
        weights.write_bytes(self.simulated.submission.weights)
        study = self.coordinator.parse(ANALYST, self.simulated.submission.package)
        self.simulated.approve(study)
        await self.coordinator.submit(study, weights)
        self.job_id = study.id
        return study.id

    async def until(self, job_id, condition):
        async with asyncio.timeout(120):
            async for _, summary in self.coordinator.watch(job_id, 0):
                if condition(summary):
                    return summary
        raise AssertionError(f"the job ended otherwise: {summary}")

    async def until_ended(self, job_id):
        summary = await self.until(job_id, lambda summary: summary.ended)
        self.rounds = [json.loads(line) for line in self.coordinator.store.rounds(job_id)]
        self.files = dict(self.coordinator.export(job_id).files())
        return summary

    @property
    def model(self):
        return safetensors.numpy.load(self.files[MODEL_FILE])

    def log(self, name):
        return self.logs[name].getvalue()

    def budget(self, name):
        with contextlib.closing(Ledger(self.folders[name].ledger)) as ledger:
            return ledger.budgets()[0]

    def uploads(self, name):
        """Each sum's upload from a site, by number."""
        found = defaultdict(bytes)
        for frame in self.received[name]:
            if frame.contribution.HasField("upload"):
                found[frame.contribution.number] += frame.contribution.upload.data
        return dict(found)
