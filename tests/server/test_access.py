"""Every method of every service, called by those who may not."""

import datetime
import json
import shutil
import subprocess

import grpc
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from blindsum.jobs.remote import CoordinatorClient
from blindsum_client.connection.channel import Dialler
from blindsum_client.connection.joining import enrolment_request
from blindsum_client.connection.route import Route
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.membership.identity import new_tls_key, private_pem
from blindsum_common.membership.invite import Invite
from blindsum_common.v1 import coordinator_pb2 as pb
from blindsum_server.api import access
from blindsum_server.authority import Authority, pem
from blindsum_server.coordinator import MAX_UNFINISHED_JOBS
from blindsum_server.folder import ServerFolder
from support.real import RealFederation, blindsum
from support.studies import python_job, table_study

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("access")]
Code = grpc.StatusCode
MEMBERS = {"site", "analyst", "viewer"}
MAY = {
    "Enrol": {"invite"},
    "Connect": {"site"},
    "GetLedgerCopy": {"site"},
    "WatchRevocations": {"site"},
    "GetUpload": {"analyst"},
    "SubmitJob": {"analyst"},
    "DeleteJob": {"analyst"},
    "CancelJob": {"analyst"},
    "FetchJob": {"analyst", "site"},
    **dict.fromkeys(
        ["Renew", "ListSites", "ListJobs", "GetJob", "WatchJob", "GetEvidence"], MEMBERS
    ),
    **dict.fromkeys(["Check", "Watch", "List"], MEMBERS | {"probe"}),
    "ServerReflectionInfo": MEMBERS,
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with RealFederation(tmp_path_factory.mktemp("access"), "max_model_gb = 0.001\n") as made:
        made.job_file, _ = table_study(made.root)
        made.enrol("lead", "analyst")
        for role in MEMBERS:
            made.enrol(role, role)
        made.start("coordinator")
        yield made


def channel(federation, certificate, key):
    authority = pem(ServerFolder(federation.server).authority.certificate)
    credentials = grpc.ssl_channel_credentials(authority, key, certificate)
    return grpc.secure_channel(f"127.0.0.1:{federation.port}", credentials)


def member(federation, name):
    membership, key = MemberFolder(federation.root / name).credentials()
    return channel(federation, membership.certificate.encode(), key)


def minted(federation, authority, name, seconds=60):
    key = new_tls_key()
    made = authority.for_client(name, key.public_key(), datetime.timedelta(seconds=seconds))
    return channel(federation, pem(made), private_pem(key))


@pytest.fixture(scope="module")
def methods(federation):
    """As the running server lists them, so a new method cannot be forgotten here."""
    with member(federation, "viewer") as opened:
        database = ProtoReflectionDescriptorDatabase(opened)
        pool = descriptor_pool.DescriptorPool(database)
        services = [pool.FindServiceByName(name) for name in database.get_services()]
    found = {
        m.name: f"/{service.full_name}/{m.name}" for service in services for m in service.methods
    }
    assert found.keys() == MAY.keys()
    return found


def outcomes(opened, methods):
    """On the wire every call is a stream, and an empty message is valid for each."""
    found = {}
    for name, path in methods.items():
        try:
            next(opened.stream_stream(path)(iter([b""]), timeout=20))
            found[name] = Code.OK
        except grpc.RpcError as error:
            found[name] = error.code()
    return found


@pytest.mark.parametrize("role", [*sorted(MEMBERS), "invite", "probe"])
def test_each_role_gets_its_own_methods_and_no_others(federation, methods, role):
    if role == "invite":
        invite = Invite.model_validate_json(federation.invite("newcomer").read_text())
        opened = channel(federation, invite.certificate.encode(), invite.key.encode())
    elif role == "probe":
        opened = minted(federation, ServerFolder(federation.server).authority, access.PROBE)
    else:
        opened = member(federation, role)
    found = outcomes(opened, methods)
    refused = {
        n for n, code in found.items() if code in (Code.PERMISSION_DENIED, Code.UNAUTHENTICATED)
    }
    assert refused == {name for name, roles in MAY.items() if role not in roles}
    assert not {Code.UNAVAILABLE, Code.INTERNAL, Code.UNKNOWN} & set(found.values())


def test_strangers_get_nothing(federation, methods):
    ours, theirs = ServerFolder(federation.server).authority, Authority.create()
    for opened, code in [
        (grpc.insecure_channel(f"127.0.0.1:{federation.port}"), Code.UNAVAILABLE),
        (channel(federation, None, None), Code.UNAVAILABLE),
        (minted(federation, theirs, "lead"), Code.UNAVAILABLE),
        (minted(federation, theirs, access.PROBE), Code.UNAVAILABLE),
        (minted(federation, ours, "lead", seconds=-5), Code.UNAVAILABLE),
        (minted(federation, ours, "lead"), Code.UNAUTHENTICATED),
    ]:
        assert set(outcomes(opened, methods).values()) == {code}


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_an_open_connection_is_worth_nothing_afterwards(federation, methods, how, monkeypatch):
    if how == "expired":
        life = datetime.timedelta(seconds=8)
        monkeypatch.setattr(
            type(ServerFolder(federation.server).settings), "certificate_life", life
        )
    job_id = federation.send(federation.job_file)
    federation.enrol(how, "analyst")
    with member(federation, how) as opened:
        request = pb.WatchJobRequest(job_id=job_id).SerializeToString()
        watching = opened.unary_stream(methods["WatchJob"])(request, timeout=60)
        assert next(watching)
        if how == "revoked":
            blindsum("server", "revoke", federation.server, how)
        with pytest.raises(grpc.RpcError) as caught:
            list(watching)
        assert caught.value.code() == Code.UNAUTHENTICATED
        assert set(outcomes(opened, methods).values()) == {Code.UNAUTHENTICATED}
    CoordinatorClient(federation.lead).cancel(job_id)


def test_a_tls_key_alone_renews_nothing(federation, tmp_path):
    request = enrolment_request(MemberFolder(tmp_path))
    asked = pb.RenewRequest(
        certificate_request=request.certificate_request, signature=request.signature
    )
    with (
        pytest.raises(InputError, match="both"),
        Dialler.of(MemberFolder(federation.lead)).calls() as stub,
    ):
        stub.Renew(asked)


def test_each_limit_refuses_and_names_itself(federation, tmp_path):
    invite = Invite.model_validate_json(federation.invite("eager").read_text())
    dialler = Dialler(
        Route(invite.address, None), invite.authority, invite.certificate, invite.key.encode()
    )
    request = enrolment_request(MemberFolder(tmp_path / "eager"))
    with pytest.raises(BlindsumError, match="30 attempts a minute"), dialler.calls() as stub:
        [stub.Enrol(request) for _ in range(access.MAX_CERTIFICATES_A_MINUTE + 1)]

    code = """
        import torch, blindsum
        class Mine(blindsum.Task):
            def model(self): return torch.nn.Linear(1000, 1000)
            def data(self, path): ...
            def loss(self, model, batch): ...
    """
    with pytest.raises(InputError, match="max_model_gb"):
        federation.send(python_job(tmp_path, code))

    with (
        pytest.raises(BlindsumError, match="larger than max"),
        Dialler.of(MemberFolder(federation.lead)).calls() as stub,
    ):
        stub.GetJob(pb.GetJobRequest(job_id="x" * 9_000_000))

    jobs = [federation.send(federation.job_file) for _ in range(MAX_UNFINISHED_JOBS)]
    with pytest.raises(BlindsumError, match="limit of 100 jobs"):
        federation.send(federation.job_file)
    with Dialler.of(MemberFolder(federation.root / "viewer")).calls() as stub:
        watches = [stub.WatchJob(pb.WatchJobRequest(job_id=jobs[0])) for _ in range(64)]
        assert all(map(next, watches))
        with pytest.raises(BlindsumError, match="64 calls at once"):
            CoordinatorClient(federation.root / "viewer").sites()
    for job_id in reversed(jobs):
        CoordinatorClient(federation.lead).cancel(job_id)


def test_the_probe_passes_only_while_the_coordinator_serves(federation, tmp_path):
    assert blindsum("server", "probe", federation.server).stdout == "serving\n"
    stopped = RealFederation(tmp_path)
    assert "stopped" in blindsum("server", "probe", stopped.server, status=1).stderr


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_reads_a_status_by_reflection(federation):
    job_id, own = federation.send(federation.job_file), federation.root / "viewer"
    words = ["-cacert", own / "authority.crt", "-cert", own / "tls.crt", "-key", own / "tls.key"]
    words += ["-d", json.dumps({"job_id": job_id}), f"127.0.0.1:{federation.port}"]
    answer = subprocess.check_output(["grpcurl", *words, "blindsum.v1.CoordinatorService/GetJob"])
    assert json.loads(answer)["status"]["state"] == "waiting"
    CoordinatorClient(federation.lead).cancel(job_id)
