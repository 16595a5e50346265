"""A worker in a process of its own."""

import asyncio
import re
import tempfile

import numpy as np
import pytest

from blindsum_client.executors.interface import LocalNoise, Request
from blindsum_client.worker.process import ProcessWorker
from blindsum_common.algorithms.training import queries
from support.rig import PERSON, PLAIN, RECORD, SITE, TABLE_TASK, as_bytes, line, separable

CACHING = """
    def data(self, path):
        import pathlib, tempfile
        pathlib.Path(tempfile.mkdtemp(), "rows.cache").write_bytes(path.read_bytes())
        return super().data(path)
"""


@pytest.mark.slow
def test_a_stopped_worker_leaves_no_temporary_file(rig, tmp_path_factory, monkeypatch):
    setup, temporary = rig.plan(line(8), CACHING).setup, tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", None)

    async def run():
        worker = ProcessWorker(setup)
        try:
            await worker.prepare()
            assert list(temporary.rglob("rows.cache"))
        finally:
            await worker.close()

    asyncio.run(run())
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("privacy", "algorithm"),
    [
        (PERSON, "fedavg"),
        pytest.param(RECORD, "fedsgd", marks=pytest.mark.slow),
        pytest.param(SITE, "fedprox", marks=pytest.mark.slow),
        pytest.param(PLAIN, "fedavg", marks=pytest.mark.slow),
    ],
)
def test_a_table_job_never_imports_torch(rig, monkeypatch, capfd, privacy, algorithm):
    """The worker's interpreter names each module on stderr as it enters `sys.modules`."""
    task = TABLE_TASK | {"model": "mlp"}
    site = rig.table(separable(90), privacy, task, algorithm=algorithm, validation=0.3)
    assert site.queries.keys() == {
        queries.STATISTICS,
        queries.HISTOGRAMS,
        queries.DISTANCES,
        queries.TRAINING,
        queries.EVALUATION,
        queries.FINAL_EVALUATION,
    }
    inputs = {
        "model": site.flat.data,
        queries.STATISTICS: as_bytes(np.append(0.0, site.compute(queries.STATISTICS)).tobytes()),
        queries.HISTOGRAMS: as_bytes(site.compute(queries.HISTOGRAMS).tobytes()),
    }
    noise = LocalNoise(sigma=1, rate=0.5, steps=2, expected_units=10)
    monkeypatch.setenv("PYTHONVERBOSE", "1")

    async def run():
        worker = ProcessWorker(site.setup)
        try:
            await worker.prepare()
            for name, query in site.queries.items():
                request = Request(query=name, round=1, clip=1, resolution=100, local_noise=noise)
                length = query.computed_length(request.parameters({}))
                given = {it: inputs[it] for it in query.inputs}
                assert (await worker.compute(given, request, length)).any()
                await worker.commit()
        finally:
            await worker.close()

    asyncio.run(run())
    imported = set(re.findall(r"^import '(\w+)", capfd.readouterr().err, re.MULTILINE))
    assert {"numpy", "blindsum_client"} <= imported
    assert "torch" not in imported
