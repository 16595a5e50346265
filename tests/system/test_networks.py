"""Slow, forgetful and broken links, proxies, separate networks, and telling their faults apart."""

import base64
import contextlib
import datetime
import os
import re
import socket
import subprocess
import time

import numpy as np
import pytest

from blindsum.simulation.federation import free_port
from blindsum_client.connection.route import BrokenRouteError, Route, check_clock
from blindsum_server import authority
from support.real import COMMAND, NO_PRIVACY, RealFederation, blindsum
from support.relay import Relay
from support.studies import VECTOR_TASK, table_study, vector_study

pytestmark = pytest.mark.slow
PASSWORD = "Basic " + base64.b64encode(b"site:secret").decode()


def test_a_job_crosses_a_slow_link_that_forgets_and_is_cut_mid_upload(tmp_path):
    width = 500_000
    rows = {name: np.full((2, width), value) for name, value in zip("abc", (1, 2, 6), strict=True)}
    job, sites = vector_study(tmp_path, rows)
    # Training is silent for longer than the relay remembers a connection.
    note = '__import__("time").sleep(7 * bool(getattr(self, "tried", 0))); self.tried = 1; '
    (tmp_path / "task.py").write_text(VECTOR_TASK.replace("return -model", f"{note}return -model"))
    with RealFederation(tmp_path) as federation, contextlib.ExitStack() as stack:
        federation.populate(sites, NO_PRIVACY)
        link = {"delay": 0.1, "bits_per_second": 4e6, "idle": 5}
        relays = {name: stack.enter_context(Relay(federation.port, **link)) for name in sites}
        for name, relay in relays.items():
            federation.redirect(name, f"127.0.0.1:{relay.port}")
        relays["a"].cut_after = 3 * width
        federation.start_all(*sites)
        model, (only,) = federation.results(federation.send(job, {"privacy.unit": "none"}))
        assert [relays[name].swallowed for name in sites] == [0, 0, 0]
        assert relays["a"].cut_after is None
        assert relays["a"].bytes_up < 1.6 * 4 * width  # Starting again would take 1.75.
    assert (only["participants"], only["seconds"] > 7 + 8) == (list("abc"), True)
    assert "repeating" not in federation.log("coordinator")
    np.testing.assert_allclose(model["weight"], 3, atol=1e-6)


def test_a_site_reaches_a_public_name_through_a_proxy(tmp_path):
    """The name resolves nowhere, and its port is not the one that the coordinator binds."""
    port = free_port()
    federation = RealFederation(
        tmp_path, options=["--bind", f"127.0.0.1:{port}"], host="fl.invalid"
    )
    with federation, Relay(port, proxy=PASSWORD) as proxy:
        federation.start("coordinator")
        url, site = f"http://site:secret@127.0.0.1:{proxy.port}", tmp_path / "a"
        clean = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        blindsum("client", "join", site, federation.invite("a"), env=clean | {"HTTPS_PROXY": url})
        wrong = clean | {"HTTPS_PROXY": url.replace("secret", "guess")}
        found = blindsum("client", "check", site, env=wrong, status=1).stdout
        assert "proxy: " in found
        assert "407" in found
        assert "guess" not in found
        blindsum("client", "join", site, federation.invite("a"), "--proxy", url, env=clean)
        federation.start("a")
        assert {line.split()[1] for line in proxy.requests} == {f"fl.invalid:{federation.port}"}


def test_check_tells_the_faults_apart(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    ours, other = RealFederation(tmp_path), RealFederation(tmp_path / "other")
    site = ours.enrol("a", data=tmp_path / "gone.csv")
    member = site.membership
    with ours, other, socket.create_server(("127.0.0.1", 0)) as silent:
        ours.start("coordinator")
        other.start("coordinator")
        for address, finding in [
            (f"127.0.0.1:{ours.port}", 'data: dataset "clinic": .*gone.csv is gone'),
            (f"127.0.0.1:{free_port()}", "port: .* refuses connections. Start"),
            (f"127.0.0.1:{other.port}", "certificate: .* not from this federation's"),
            (f"localhost:{ours.port}", "certificate: the coordinator's is for 127.0.0.1, and not"),
        ]:
            ours.redirect("a", address)
            assert re.search(finding, blindsum("client", "check", site.path, status=1).stdout)

        def cause(route, certificate=member.certificate):
            with pytest.raises(BrokenRouteError) as caught:
                route.check(member.authority, certificate)
            return str(caught.value).partition(":")[0]

        assert cause(Route(f"127.0.0.1:{silent.getsockname()[1]}", None)) == "port"
        assert cause(Route(member.address, f"http://127.0.0.1:{free_port()}")) == "proxy"
        monkeypatch.setattr(authority, "CLOCK_SLACK", datetime.timedelta(days=-2))
        early = ours.enrol("early").membership.certificate
        assert cause(Route(member.address, None), early) == "clock"

        def unknown(*_):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

        monkeypatch.setattr(socket, "getaddrinfo", unknown)
        assert cause(Route("fl.invalid:443", None)) == "DNS"
    check_clock(time.time() + 60)
    with pytest.raises(BrokenRouteError, match="120 minutes behind"):
        check_clock(time.time() + 7200)


@pytest.fixture
def namespaces():
    """A coordinator's network, joined by a cable to each of three sites' and to nothing else."""
    names = {name: f"blindsum-{os.getpid()}-{name}" for name in ("coordinator", *"abc")}

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as stack:
        try:
            for space in names.values():
                ip(f"netns add {space}")
                stack.callback(ip, f"netns delete {space}")
                ip(f"-n {space} link set lo up")
        except OSError:
            pytest.skip("needs iproute2")
        except subprocess.CalledProcessError:
            pytest.skip("needs the right to make network namespaces")
        hub = names["coordinator"]
        for number, name in enumerate("abc"):
            ip(f"-n {hub} link add to-{name} type veth peer name uplink netns {names[name]}")
            for space, device, end in ((hub, f"to-{name}", 1), (names[name], "uplink", 2)):
                ip(f"-n {space} address add 10.77.{number}.{end}/24 dev {device}")
                ip(f"-n {space} link set {device} up")
            ip(f"-n {names[name]} route add default via 10.77.{number}.1")
        yield {name: ["ip", "netns", "exec", space, *COMMAND] for name, space in names.items()}


def test_a_job_finishes_across_network_namespaces(tmp_path, namespaces):
    job, sites = table_study(tmp_path)
    with RealFederation(tmp_path, host="10.77.0.1") as federation:
        federation.commands = namespaces
        federation.populate(sites)
        federation.start_all(*sites)
        words = ["job", "submit", job, "--as", federation.lead, "--wait"]
        done = subprocess.run([*namespaces["a"], *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "round 4/4 | 3 sites" in federation.log("coordinator")
