"""A restored coordinator keeps out whoever was revoked after its backup."""

import shutil
import sys

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store
from support.bookkeeping import command
from support.real import RealFederation, eventually

# The coordinator, refusing at once the calls that it would first hold for a while.
IMPATIENT = """
from blindsum.cli.main import main
from blindsum_server.api import revocation_exchange
revocation_exchange._HOLD_SECONDS = 0
main()
"""


def registry(path):
    return Registry(server := ServerFolder(path), open_store(server))


def names(path):
    return [member.name for member in registry(path).members()]


def backed_up(root, options=()):
    federation = RealFederation(root, options=options)
    federation.populate(dict.fromkeys("abc"))
    federation.enrol("thief", "analyst")
    command("server", "invite", federation.server, "late", "--out", root / "late.invite")
    command("server", "backup", federation.server, "--out", root / "backup")
    return federation


@pytest.mark.slow
def test_sites_tell_a_restored_coordinator_who_was_revoked(tmp_path):
    with backed_up(tmp_path) as federation:
        federation.start_all("b")
        for name in ("a", "thief"):
            command("server", "revoke", federation.server, name)
        stored = tmp_path / "b" / "revocations.json"
        eventually(lambda: stored.exists() and stored.read_text().count("+00:00") == 2)
        federation.stop("b")
        federation.stop("coordinator", kill=True)
        shutil.rmtree(federation.server)
        assert "0 of 3" in command("server", "restore", federation.server, tmp_path / "backup")
        federation.commands["coordinator"] = [sys.executable, "-c", IMPATIENT]
        federation.start("coordinator")
        assert "serves no member" in federation.log("coordinator")

        federation.start("a", wait=False)
        eventually(lambda: "1 of 3 have" in federation.log("a"))
        with pytest.raises(BlindsumError, match=r"serves no member.*--confirm"):
            CoordinatorClient(tmp_path / "thief").jobs()
        with pytest.raises(BlindsumError, match="revoked"):
            command("client", "join", tmp_path / "late", tmp_path / "late.invite")
        for started in [federation.start(name, wait=False) for name in "bc"]:
            eventually(started)
        assert [site["name"] for site in CoordinatorClient(federation.lead).sites()] == ["b", "c"]
        with pytest.raises(BlindsumError, match="revoked"):
            CoordinatorClient(tmp_path / "thief").jobs()
        assert "connected to" not in federation.log("a")
        assert "Traceback" not in federation.log("coordinator")


@pytest.mark.slow
def test_the_operator_confirms_a_backup_that_was_itself_waiting(tmp_path):
    with backed_up(tmp_path) as federation:
        shutil.rmtree(federation.server)
        command("server", "restore", federation.server, tmp_path / "backup")
        federation.enrol("newcomer")
        registry(federation.server).confirmation.note_answer("a")
        command("server", "backup", federation.server, "--out", tmp_path / "second")
        assert "0 of 3" in command("server", "restore", tmp_path / "again", tmp_path / "second")
        federation.start("again")
        assert "thief" in command("server", "members", tmp_path / "again")
        command("server", "revoke", tmp_path / "again", "thief")
        command("server", "members", tmp_path / "again", "--confirm")
        assert CoordinatorClient(federation.lead).jobs() == []


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_the_original_database_confirms_the_members_once(tmp_path, request, kind):
    def database():
        return ["--database", request.getfixturevalue("new_database")()] if kind != "sqlite" else []

    federation = backed_up(tmp_path, database())
    command("server", "revoke", federation.server, "thief")
    if kind == "postgresql":
        shutil.rmtree(federation.server)
    said = command("server", "restore", tmp_path / "new", tmp_path / "backup", *database())
    assert "original database: thief." in said
    assert registry(tmp_path / "new").confirmation.poll() is None
    assert registry(tmp_path / "new").invited_sites() == []
    assert "intact" in command("audit", "verify", tmp_path / "new")

    # The original knows nothing of what its successor has revoked.
    command("server", "revoke", tmp_path / "new", "a")
    said = command("server", "restore", tmp_path / "newer", tmp_path / "backup", *database())
    assert "serves no member" in said
    revocations = registry(tmp_path / "newer").revocations
    signed = registry(tmp_path / "new").revocations.signed()
    assert revocations.merge(revocations.verified(signed), "site b") == ["a"]


def test_a_list_ends_only_the_enrolments_before_it(tmp_path):
    federation = backed_up(tmp_path)
    for name in "abc":
        command("server", "revoke", federation.server, name)
    shutil.rmtree(tmp_path / "a")
    federation.enrol("a")  # With a new key.
    federation.enrol("b")  # With the key that was revoked.
    command("server", "backup", federation.server, "--out", tmp_path / "later")
    signed = registry(federation.server).revocations.signed()

    for backup, sites in {"later": ["a", "b"], "backup": ["c"]}.items():
        shutil.rmtree(federation.server)
        command("server", "restore", federation.server, tmp_path / backup)
        if backup == "backup":
            federation.enrol("c")  # Invited again, before any site has presented the list.
        revocations = registry(federation.server).revocations
        revocations.merge(revocations.verified(signed), "site a")
        assert names(federation.server) == [*sites, "lead", "thief"]

    for bad in (signed.replace(b"+00:00", b"+00:01"), signed[:-9]):
        with pytest.raises(ProtocolError):
            revocations.verified(bad)
