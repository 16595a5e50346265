"""Choosing a device. Stand-ins play a GPU, so no CUDA kernel is run."""

import asyncio
import io

import pytest
import torch

from blindsum_client.daemon.run import run_daemon
from blindsum_client.executors.interface import WorkError
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.rules import DEFAULT_POLICY, load_policy
from blindsum_client.worker import device_trial
from blindsum_common.errors import InputError
from blindsum_common.runtime.log import make_log
from support.rig import line
from support.site_commands import run


@pytest.fixture
def on_a_gpu_without_kernels(rig, monkeypatch):
    ones = torch.ones

    def only_on_the_cpu(*shape, device="cpu", **more):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available\nMore advice.")
        return ones(*shape, device=device, **more)

    def start(device):
        site = rig.plan(line(8))
        site.setup = site.setup.model_copy(update={"device": device})
        with monkeypatch.context() as patch:
            patch.setattr(torch, "ones", only_on_the_cpu)
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "set_device", lambda device: None)
            return site.start()

    return start


def test_the_automatic_choice_falls_back_and_says_why(on_a_gpu_without_kernels):
    site = on_a_gpu_without_kernels("auto")
    assert site.prepared.device.failed
    assert "cpu, since cuda:0 does not work" in site.prepared.device.text
    assert "no kernel image" in site.prepared.device.text
    assert site.train().any()
    assert not on_a_gpu_without_kernels("cpu").prepared.device.failed


@pytest.mark.parametrize(("name", "why"), [("cuda", "no kernel image"), ("cuda:1", "is cuda:0")])
def test_a_named_gpu_must_work(on_a_gpu_without_kernels, name, why):
    with pytest.raises(WorkError, match=f"{why}.*policy.toml"):
        on_a_gpu_without_kernels(name)


@pytest.mark.slow
def test_the_daemon_and_the_check_try_a_named_gpu(site):
    folder = MemberFolder(site.path)
    folder.policy.write_text('device = "cuda:99"')
    with pytest.raises(InputError, match=r"cuda:99.* does not work.*policy\.toml"):
        asyncio.run(run_daemon(folder, make_log(io.StringIO())))
    assert "PROBLEM device" in run("client", "check", site.path, status=1)


def test_a_site_with_only_tables_starts_no_torch(site, monkeypatch):
    monkeypatch.setattr(device_trial, "_COMMAND", ["false"])
    assert "device: cpu for table jobs" in run("client", "check", site.path)
    MemberFolder(site.path).policy.write_text('device = "cuda"')
    assert "cannot be tried" in run("client", "check", site.path, status=1)


def test_the_policy_names_a_device(tmp_path):
    path = tmp_path / "policy.toml"
    for text in DEFAULT_POLICY, "version = 1":
        path.write_text(text)
        assert load_policy(path).device == "auto"
    for bad in "gpu", "mps", "cuda:-1", "":
        path.write_text(f'device = "{bad}"')
        with pytest.raises(InputError, match="cuda:1"):
            load_policy(path)
