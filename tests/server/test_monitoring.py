import asyncio
import json
import re
import shutil
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from blindsum.simulation.federation import free_port
from blindsum_server.jobs import base
from support.in_process import Federation
from support.real import RealFederation, blindsum, eventually
from support.studies import classifier_study, table_study, vector_study

DEPLOY = Path(__file__).parents[2] / "deploy" / "monitoring"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


@pytest.mark.parametrize("signal", [0, 1])
def test_noise_that_drowns_the_signal_is_warned_of(tmp_path, signal):
    study = vector_study(tmp_path, {name: np.full((400, 50), signal) for name in "abc"})
    # Pure noise passes for a signal once in 40 jobs.
    runs = (Federation(*study, {"training.rounds": 11}).run() for _ in range(1 if signal else 4))
    assert any("noise" in summary.warnings for summary in runs) == (not signal)


@pytest.mark.parametrize(("rate", "diverges"), [(0.02, False), (300.0, True)])
def test_a_diverging_loss_is_warned_of(tmp_path, rate, diverges):
    settings = {"privacy.unit": "none", "training.rounds": 8, "training.server_learning_rate": rate}
    settings["training.server_optimizer"] = "momentum"
    federation = Federation(*classifier_study(tmp_path), settings)
    federation.run()
    assert ("the loss is diverging" in federation.log("coordinator")) == diverges


def test_a_stall_and_a_certificate_near_its_end_are_warned_of_while_they_last(
    tmp_path, monkeypatch
):
    federation = Federation(*table_study(tmp_path), {"training.rounds": 10_000})

    async def watched():
        async with federation.running():
            job_id, coordinator = await federation.submit(), federation.coordinator
            await federation.until(job_id, lambda summary: summary.rounds)
            coordinator.review()
            assert not {"stall", "certificate"} & coordinator.summary(job_id).warnings.keys()
            with monkeypatch.context() as patch:
                patch.setattr(base, "_LEAST_STALL_SECONDS", 0)
                patch.setattr(base, "_STALL_ROUNDS", 0)
                patch.setattr(coordinator.registry, "expiries", lambda: {"b": 86400.0})
                coordinator.review()
            lines = "\n".join(coordinator.summary(job_id).lines())
            assert "Warning: stalled" in lines
            assert "Warning: the certificate of b ends on 1970" in lines
            coordinator.review()
            assert not {"stall", "certificate"} & coordinator.summary(job_id).warnings.keys()

    asyncio.run(watched())
    assert "warning: stalled" in federation.log("coordinator")


@needs_promtool
def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    rules = [{"record": "query", "expr": it["expr"]} for panel in panels for it in panel["targets"]]
    (tmp_path / "queries").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", DEPLOY / "alerts.yaml"], check=True)
    subprocess.run(["promtool", "check", "rules", "--lint=none", tmp_path / "queries"], check=True)


@pytest.mark.slow
def test_a_real_job_is_watched_scraped_audited_and_reported(tmp_path):
    job, sites = table_study(tmp_path)
    port, policy = free_port(), 'organisation = "St <b>Anne</b> | =1+1"\ncountry = "CH"\n'
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape():
        return direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()

    with RealFederation(tmp_path / "all", f'metrics = "127.0.0.1:{port}"\n') as federation:
        federation.populate(sites, policy)
        viewer = federation.enrol("officer", "viewer").path
        federation.start_all(*sites)
        assert "Skew: label" in federation.job("assess", job).stdout
        job_id = federation.submit(job)
        watched = federation.job("watch", job_id, "--tensorboard", tmp_path / "events")
        federation.job("fetch", job_id, "--out", tmp_path / "out")
        blindsum("job", "report", job_id, "--as", viewer, "--out", tmp_path / "report")
        eventually(lambda: "blindsum_sites_online 3.0" in scrape())
        metrics = scrape()

    assert re.search(r"^b +4 +0 +0\.\d\d", watched.stderr, re.MULTILINE)
    assert f'blindsum_job_rounds{{job_id="{job_id}"}} 4.0' in metrics
    assert f'job_id="{job_id}",outcome="joined",site="c"}} 4.0' in metrics
    for file in DEPLOY.iterdir():
        assert all(
            f"HELP {name} " in metrics for name in re.findall(r"blindsum_\w+", file.read_text())
        )
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=metrics.encode(), check=True)

    (events,), steps = (path.read_bytes() for path in (tmp_path / "events").iterdir()), []
    while events:  # Each record is a length, a checksum, an event and a checksum.
        end = 12 + int.from_bytes(events[:8], "little")
        event, events = Event.FromString(events[12:end]), events[end + 4 :]
        steps += [event.step for value in event.summary.value if value.tag == "round/epsilon"]
    assert steps == [1, 2, 3, 4]

    annex = (tmp_path / "report/dpia.md").read_text()
    assert r"| a | St &lt;b&gt;Anne&lt;/b&gt; \| \=1+1 | CH |" in annex
    assert "lead fetched the results" in annex
    assert "simulation" not in annex
    head = ("--head", tmp_path / "out/evidence.json")
    assert "agree with the head" in blindsum("audit", "verify", federation.server, *head).stdout
    shown = blindsum("audit", "show", federation.server, "--job", job_id, "--json").stdout
    events = [json.loads(it)["event"] for it in shown.splitlines()]
    assert events == ["job", *["round"] * 4, "end", "download"]
