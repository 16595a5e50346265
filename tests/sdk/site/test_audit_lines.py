"""`audit show`, for a site and for the coordinator."""

import re
import tarfile
from pathlib import Path

import pytest

from blindsum.site.audit_events import SENTENCES
from blindsum.site.audit_lines import audit_lines
from blindsum_client.privacy.ledger.budget import job_epsilon
from blindsum_common.results.summary import epsilon_text
from support.in_process import Federation
from support.site_commands import run
from support.studies import table_study

ROOT = Path(__file__).resolve().parents[3]
PURPOSE = "Outcome after stroke, ethics approval 114"


def epsilons(text):
    return re.findall(r"epsilon so far is (\d+\.\d+)", text)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["record", "site"])
def test_the_epsilon_so_far_ends_at_the_ledgers_and_rounds_share_lines(tmp_path, unit):
    overrides = {"training.rounds": 12, "training.evaluate_every": 6, "privacy.unit": unit}
    federation = Federation(*table_study(tmp_path), overrides | {"purpose": PURPOSE})
    summary, site = federation.run(), federation.folders["a"].path
    (account,) = federation.budget("a").accounts
    short, long = run("audit", "show", site), run("audit", "show", site, "--all")
    assert len(long.splitlines()) == len(run("audit", "show", site, "--json").splitlines())
    assert len(short.splitlines()) == len(long.splitlines()) - 10
    assert "Released a model update 6 times" in short
    assert epsilons(short)[-1] == epsilons(long)[-1] == epsilon_text(summary.epsilon)
    assert epsilon_text(job_epsilon(account)) in short.splitlines()[-1]
    assert ("for one record" in short) == (unit == "site")

    central = run("audit", "show", federation.simulated.server.path, "--job", summary.id)
    assert "Finished rounds 1 to 12 with a, b, c" in central
    assert epsilons(central)[-1] == epsilon_text(summary.epsilon)
    assert PURPOSE in central
    assert PURPOSE in short

    for name, data in federation.files.items():
        (file := tmp_path / "results" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    run("job", "report", tmp_path / "results", "--out", tmp_path / "report")
    assert PURPOSE in (tmp_path / "report/dpia.md").read_text()


def test_a_release_that_is_charged_to_both_parts_counts_once():
    entry = {"time": "2026-01-01T00:00:00", "event": "release", "job": "j", "dataset": "d"}
    entry |= {"kind": "description", "round": 1, "values": 5, "protocol": "masking"}
    entries = [
        entry | {"number": number, "cost": {"part": part, "divergence": 0.1, "order": 8}}
        for number, part in enumerate(["training", "validation"] * 2, 1)
    ]
    (line,) = audit_lines(entries, lambda _: None)
    assert "2 times" in line
    assert ": 10 values" in line
    lines = audit_lines(entries, lambda _: None, each=True)
    assert [": 5 values" in it for it in lines] == [True, True]


def test_every_event_in_the_source_has_a_sentence():
    call = re.compile(
        r'(?:\.append|\.append_after|\.record|\._log)\(\s*(?:db, )?(?:last, )?"([a-z ]+)"'
    )
    files = [it for part in ("server", "client") for it in (ROOT / part).rglob("*.py")]
    sources = [text for it in files if re.search("audit|ledger", text := it.read_text(), re.I)]
    events = {event for text in sources for event in call.findall(text)}
    assert events | {"download"} == {*SENTENCES, "release", "round"}


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"event": "restore", "backup_head": 7}, "ended at #7"),
        ({"event": "rewind", "job": "j", "rounds": 3}, "checkpoint of round 3"),
        ({"event": "deletion", "job": "j", "member": "lead"}, "deleted by lead"),
        ({"event": "deletion", "job": "j", "by": "the operator"}, "deleted by the operator"),
        ({"event": "download resumed", "member": "m", "rounds": 2}, "m resumed fetching"),
        ({"event": "revocation", "member": "m", "learnt_from": "b"}, "learnt again from b"),
        ({"event": "members confirmed", "by": "the sites"}, "by the sites"),
        ({"event": "gap", "cause": "Lost", "jobs": ["j"]}, "spent in full: j"),
        ({"event": "reconcile", "spent": [["d", [1.001, 1e-5]], ["e", None]], "jobs": []}, "1.01"),
        ({"event": "new", "size": 3}, 'Event "new": {"size": 3}'),
        ({"event": "end", "other": "form"}, '{"other": "form"}'),
    ],
)
def test_rare_and_unknown_events_show(entry, words):
    (line,) = audit_lines([{"number": 1, "time": "2026-01-01T00:00:00"} | entry], lambda _: None)
    assert words in line


def test_the_logs_of_the_last_release_read_as_sentences(tmp_path):
    with tarfile.open(ROOT / "tests/upgrade/53b5b1b.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    site, central = (run("audit", "show", tmp_path / it) for it in ("a", "coordinator"))
    assert 'Event "' not in site + central
    ends = [line for line in central.splitlines() if "The job finished" in line and epsilons(line)]
    assert ends
    for line in ends:
        job = re.search(r"#\d+  (\S+):", line)[1]
        assert epsilons(run("audit", "show", tmp_path / "a", "--job", job))[-1:] == epsilons(line)
