"""Joining, renewing, pinning, leaving and being put out, while jobs run."""

import json
import shutil
import stat

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum_client.connection.joining import enrolment_request
from blindsum_client.folder import MemberFolder
from blindsum_common.membership.identity import fingerprint
from support.bookkeeping import command
from support.in_process import Federation
from support.real import LONG, RealFederation, blindsum, eventually
from support.studies import table_study, write_table


def next_participants(federation, job_id, wanted):
    for lines, _ in CoordinatorClient(federation.lead).watch(job_id):
        if lines and json.loads(lines[-1])["participants"] == list(wanted):
            return True
    return False


@pytest.mark.slow
def test_sites_come_and_go_during_a_job(tmp_path):
    job, sites = table_study(tmp_path)
    with RealFederation(tmp_path) as federation:
        federation.populate(sites)
        federation.enrol("second", "analyst")
        federation.start_all(*sites)
        job_id = federation.send(job, LONG | {"fetchers": ["b"]})
        assert next_participants(federation, job_id, "abc")
        before = (tmp_path / "a" / "member.json").read_bytes()

        federation.add_site("d", write_table(tmp_path / "d.csv", seed=9))
        assert next_participants(federation, job_id, "abcd")
        assert (tmp_path / "a" / "member.json").read_bytes() == before

        for name, status in {"lead": 0, "b": 0, "a": 1, "second": 1}.items():
            words = "fetch", job_id, "--as", tmp_path / name, "--out", tmp_path / "out"
            assert ("fetchers" in blindsum("job", *words, status=status).stderr) == bool(status)

        blindsum("server", "revoke", federation.server, "a")
        eventually(lambda: "a is offline: it was revoked" in federation.log("coordinator"))
        assert next_participants(federation, job_id, "bcd")
        eventually(lambda: "revoked" in federation.log("a"))

        assert "stays spent" in blindsum("client", "withdraw", tmp_path / "b", job_id).stdout
        spent = federation.budget("b").accounts
        summary = federation.until(job_id, lambda it: "b" in it.refusals and "paused" in it.detail)
        assert summary.refusals["b"].startswith("withdrawn")

        # A new invite lets the same folder in again, and its daemon finds that out by itself.
        federation.join("a")
        assert next_participants(federation, job_id, "acd")
        assert federation.budget("b").accounts == spent

        assert job_id in blindsum("client", "remove", tmp_path / "c", "clinic").stdout
        assert "only 2 can take part" in federation.until(job_id).detail
        assert [federation.stop(name) for name in ("c", "coordinator")] == [0, 0]
        assert "Traceback" not in federation.log("coordinator")
    blindsum("client", "update", tmp_path / "c", "clinic", sites["a"], "--one-row-each")
    assert [account.released for account in federation.budget("c").accounts] == [True]


@pytest.mark.slow
def test_certificates_renew_under_a_running_job_and_an_expired_site_returns(tmp_path):
    job, sites = table_study(tmp_path)
    with RealFederation(tmp_path, f"certificate_days = {30 / 86400}\n") as federation:
        federation.populate(sites)
        idle = federation.enrol("idle", data=sites["a"])
        identity, first_key = idle.identity().public, (tmp_path / "a" / "tls.key").read_bytes()
        federation.start_all(*sites)
        job_id = federation.send(job, LONG | {"sites": list(sites)})
        eventually(
            lambda: (
                CoordinatorClient(federation.lead).sites()
                and all(federation.log(n).count("renewed") >= 2 for n in sites)
            )
        )
        done = federation.status(job_id)["rounds"]
        federation.until(job_id, lambda summary: summary.rounds > done)
        log = federation.log("coordinator")
        assert "renewed the coordinator's" in log
        assert "lead renewed" in log
        assert "dropped" not in log
        assert "offline:" not in log
        assert (tmp_path / "a" / "tls.key").read_bytes() != first_key

        assert (
            "certificate: this member's expired"
            in blindsum("client", "check", idle.path, status=1).stdout
        )
        federation.join("idle")
        blindsum("client", "check", idle.path)
        assert (idle.identity().public, federation.budget("idle").dataset.name) == (
            identity,
            "clinic",
        )
    secrets = [*tmp_path.glob("*/*.key"), federation.server / "authority.pem"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}


@pytest.mark.parametrize("saved", [False, True])
def test_a_renewal_killed_halfway_leaves_a_key_that_fits(tmp_path, saved):
    folder = RealFederation(tmp_path).enrol("a")
    good = folder.tls_key.read_bytes()
    enrolment_request(folder)
    if saved:  # As if the new certificate was written, and its key not yet moved into place.
        folder.next_tls_key.replace(folder.tls_key)
        folder.next_tls_key.write_bytes(good)
    assert folder.credentials()[1] == good
    enrolment_request(folder)
    assert folder.credentials()[1] == good


@pytest.mark.parametrize(("pinned", "rounds"), [("bcd", "abcd"), ("bc", "bcd"), ("bcD", "bcd")])
def test_a_site_with_pins_sums_only_with_them(tmp_path, pinned, rounds):
    """A capital stands for a name that is pinned to another key."""
    federation = Federation(*table_study(tmp_path, "abcd"))
    federation.folders["a"].pins.unlink()
    for name in pinned:
        key = federation.folders[name if name.islower() else "b"].identity().public
        command(
            "client", "trust", federation.folders["a"].path, name.lower(), fingerprint(key).upper()
        )
    summary = federation.run()
    assert summary.state == "finished"
    assert ("trust: this site pins" in federation.log("coordinator")) == (rounds == "bcd")
    assert bool(federation.uploads("a")) == (rounds == "abcd")


@pytest.mark.slow
def test_datasets_and_pins_explain_their_mistakes(tmp_path):
    site = RealFederation(tmp_path).enrol("a", data=write_table(tmp_path / "a.csv")).path
    copy = shutil.copy(tmp_path / "a.csv", tmp_path / "copy.csv")
    added = blindsum("client", "add", site, "again", copy, "--epsilon", 1, "--one-row-each")
    assert '"clinic" is the same file' in added.stderr
    assert "Offered to jobs: 'age', " in added.stdout
    (tmp_path / "bare.csv").write_text("63,1,145\n67,0,160\n")
    bare = blindsum("client", "update", site, "again", tmp_path / "bare.csv", status=2)
    assert "no header" in bare.stderr
    assert (
        fingerprint(MemberFolder(site).identity().public)
        in blindsum("client", "trust", site).stdout
    )
    for words, remedy in [
        (("client", "update", site, "clinik", copy), "It has: again, clinic"),
        (("client", "withdraw", site, "../policy.toml"), "client budget"),
        (("client", "trust", site, "b", "12ab"), "32 digits"),
        (("client", "trust", site, "b"), "NAME FINGERPRINT"),
        (("server", "revoke", tmp_path / "coordinator", "A"), "Is it a?"),
    ]:
        assert remedy in blindsum(*words, status=2).stderr
