"""What a site requires before it shows a partner anything in a vertical job."""

import asyncio

import pytest

from blindsum_client.policy.pins import load_pins, save_pins
from blindsum_common.v1.site_pb2 import DECISION_PENDING
from blindsum_common.vertical import intersection
from support.in_process import Federation
from support.studies import read_rows, vertical_study, write_rows


def sent_nothing(federation, site):
    return not any(frame.contribution.HasField("envelope") for frame in federation.received[site])


def waits_for(federation, site, rule):
    """Run the job until the site says that it is pending for this reason."""

    async def scenario():
        pending = asyncio.Event()

        def watch(sender, frame):
            status = frame.status
            if (sender, status.decision, status.reason.rule) == (site, DECISION_PENDING, rule):
                pending.set()

        federation.upward = watch
        async with federation.running(), asyncio.timeout(60):
            await federation.submit()
            await pending.wait()

    asyncio.run(scenario())


def test_a_party_waits_until_it_has_confirmed_its_partners(tmp_path):
    federation = Federation(*vertical_study(tmp_path))
    federation.folders["insurer"].pins.unlink()
    waits_for(federation, "insurer", "trust")
    assert "confirmed bank, retailer" in federation.log("insurer").replace(" and", ",")
    assert sent_nothing(federation, "insurer")


def test_a_partner_with_another_key_than_was_confirmed_gets_nothing(tmp_path):
    federation = Federation(*vertical_study(tmp_path))
    pins = load_pins(path := federation.folders["insurer"].pins)
    pins.peers["bank"] = pins.peers["retailer"]
    save_pins(path, pins)
    summary = federation.run()
    assert summary.state == "failed"
    assert "bank has another key" in summary.detail
    assert sent_nothing(federation, "insurer")


def test_each_job_waits_for_its_own_approval(tmp_path, monkeypatch):
    federation = Federation(*vertical_study(tmp_path, 150))
    assert federation.run().state == "finished"
    federation.received.clear()
    monkeypatch.setattr(federation.simulated, "approve", lambda study: None)
    waits_for(federation, "insurer", "approval")
    assert sent_nothing(federation, "insurer")


@pytest.mark.parametrize(
    ("settings", "state"), [({}, "failed"), ({"privacy.label_epsilon": 3}, "finished")]
)
def test_going_without_label_privacy_is_the_holders_own_choice(tmp_path, settings, state):
    federation = Federation(*vertical_study(tmp_path, 150), settings)
    for folder in federation.folders.values():
        folder.policy.write_text("allow_vertical = true")
    summary = federation.run()
    assert summary.state == state
    assert ("allow_exact_labels" in summary.detail) == (state == "failed")


@pytest.mark.parametrize("real_ids", [0, 1])
def test_a_holder_with_few_real_ids_does_not_learn_which_a_party_has(
    tmp_path, monkeypatch, real_ids
):
    job, sites = vertical_study(tmp_path)
    real = [row[0] for row in read_rows(sites["insurer"])][1:][:real_ids]
    ids = [*real, *(f"made up {number}" for number in range(150))]
    write_rows(sites["bank"], [["id", "a", "default"], *([it, 1, "no"] for it in ids)])
    learnt, match = [], intersection.match

    async def spy(*arguments):
        learnt.append(places := await match(*arguments))
        return places

    monkeypatch.setattr(intersection, "match", spy)
    assert "minimum of 100" in Federation(job, sites).run().detail
    assert not learnt


def test_a_party_with_one_id_does_not_learn_whether_the_holder_has_it(tmp_path):
    job, sites = vertical_study(tmp_path)
    write_rows(sites["insurer"], [["id", "b"], read_rows(sites["bank"])[1][:2]])
    federation = Federation(job, sites)
    assert "minimum of 100" in federation.run().detail
    assert " of 1 ID" not in federation.log("insurer")
