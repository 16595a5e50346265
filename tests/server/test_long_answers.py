"""Lists of jobs and of rounds that are longer than a message, as with thousands of sites."""

import json

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum_common.job.study import Study
from blindsum_common.results.summary import RoundRecord
from blindsum_common.transport.network import MAX_MESSAGE_BYTES
from blindsum_server.folder import ServerFolder
from blindsum_server.storage.store import JobStore, open_store
from support.real import RealFederation
from support.studies import table_study

SITES = [f"the-hospital-of-town-{number:05}" for number in range(10_000)]
COUNT = 40


@pytest.mark.slow
def test_every_job_is_listed_and_every_round_watched(tmp_path):
    assert COUNT * len("".join(SITES)) > MAX_MESSAGE_BYTES
    with RealFederation(tmp_path) as federation:
        federation.enrol("lead", "analyst")
        federation.start("coordinator")
        remote = CoordinatorClient(federation.lead)
        first = remote.cancel(federation.send(table_study(tmp_path)[0]))
        store = JobStore(open_store(ServerFolder(federation.server)))
        package, ids = store.study(first.id).package, [f"job-{n}" for n in range(COUNT)]
        for job_id in ids:
            summary = first.model_copy(update={"id": job_id, "sites": SITES})
            store.add(Study.parse(job_id, package), summary)
        facts = {"sites": len(SITES), "participants": SITES, "dropped": {}, "epsilon": 1}
        facts |= {"seconds": 1, "bytes_up": 1, "bytes_down": 1}
        records = [RoundRecord(round=number + 1, **facts) for number in range(COUNT)]
        store.save(summary.model_copy(update={"rounds": COUNT}), *records)

        assert [job.id for job in remote.jobs()] == [*reversed(ids), first.id]
        watched = [json.loads(line) for lines, _ in remote.watch(ids[-1]) for line in lines]
        assert [line["round"] for line in watched] == [*range(1, COUNT + 1)]
