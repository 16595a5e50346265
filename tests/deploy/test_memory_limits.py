"""The shipped memory limits against the jobs that the shipped commands accept."""

import asyncio
import io
import re
from pathlib import Path

import pytest

from blindsum_common.errors import InputError
from blindsum_common.job.study import Study
from blindsum_common.runtime.log import make_log
from blindsum_server.coordinator import Coordinator
from blindsum_server.jobs.memory import BASE_GB, PEAK_COPIES, model_gb, room_for_models
from support.in_process import Federation
from support.studies import table_study

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
SITE_BASE_GB = 3  # The daemon, torch, and a loader's shared memory.


def numbers(pattern, *names):
    text = "".join((DEPLOY / name).read_text() for name in names)
    return [int(found) for found in re.findall(pattern, text)]


@pytest.mark.parametrize(
    "files",
    [
        ["compose.yaml"],
        ["kubernetes/coordinator/deployment.yaml", "kubernetes/site/deployment.yaml"],
        ["systemd/blindsum-coordinator.service", "systemd/blindsum-site.service"],
    ],
)
def test_the_limits_hold_every_job_that_is_accepted(files):
    (declared,) = numbers(r'--memory-gb[", ]+(\d+)', *files)
    coordinator, site = numbers(r"(?:mem_limit: |MemoryMax=|limits: \{memory: )(\d+)[gG]", *files)
    assert declared == coordinator
    assert SITE_BASE_GB + PEAK_COPIES * room_for_models(declared) <= site
    assert room_for_models(declared) > 4e-9 * 110e6  # BERT's base model.


def test_a_job_is_refused_or_queued_for_want_of_memory(tmp_path):
    federation = Federation(*table_study(tmp_path))
    package = federation.simulated.submission.package
    one = PEAK_COPIES * model_gb(Study.parse("job", package))

    def start(jobs):
        server, log = federation.simulated.server, make_log(io.StringIO())
        federation.coordinator = Coordinator(server, log, BASE_GB + jobs * one)
        return federation.coordinator

    async def run():
        coordinator = start(0.9)
        with pytest.raises(InputError, match="--memory-gb"):
            await federation.submit()
        await coordinator.close()
        coordinator = start(2.5)
        first, second, third = [await federation.submit() for _ in range(3)]
        assert set(coordinator._active) == {first, second}
        await coordinator.cancel(first, "lead")
        assert set(coordinator._active) == {second, third}
        await coordinator.close()

    asyncio.run(run())
