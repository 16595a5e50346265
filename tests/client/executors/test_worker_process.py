"""A worker in a process of its own."""

import asyncio
import tempfile

from blindsum_client.worker.process import ProcessWorker
from support.rig import line

CACHING = """
    def data(self, path):
        import pathlib, tempfile
        pathlib.Path(tempfile.mkdtemp(), "rows.cache").write_bytes(path.read_bytes())
        return super().data(path)
"""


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
