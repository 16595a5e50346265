"""Seeded kills and link cuts, at every step of a round. BLINDSUM_CHAOS=200 makes the long run."""

import contextlib
import itertools
import json
import os
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
from opacus.accountants.analysis.rdp import compute_rdp

import blindsum
from blindsum.jobs.remote import CoordinatorClient
from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.job.cost import calibration_of
from blindsum_common.job.load import load_job
from blindsum_common.results.summary import MODEL_FILE
from support.real import NO_PRIVACY, RealFederation, eventually
from support.real import blindsum as run
from support.relay import Relay
from support.studies import python_job

EVENTS = int(os.environ.get("BLINDSUM_CHAOS", "4"))
STEPS = ["keys", "shares", "upload", "mid-upload", "opening", "checkpoint", "record", "prune"]
VICTIMS = ["coordinator", "link", "daemon", "worker"]
SITES = "abcd"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + 20 * EVENTS)]

# Wide enough for an upload of two chunks, with shuffling and dropout to reproduce.
TASK = """
import numpy as np
import torch
import blindsum

class Mine(blindsum.Task):
    def model(self):
        layers = torch.nn.Linear(8, 14000), torch.nn.Dropout(0.1), torch.nn.Linear(14000, 1)
        return torch.nn.Sequential(*layers)
    def data(self, path):
        return torch.utils.data.TensorDataset(torch.from_numpy(np.load(path)).float())
    def loss(self, model, batch):
        return (model(batch[0])[:, 0] - batch[0].sum(1).sin()).square()
"""


def study(folder, settings):
    sites = {name: folder / f"{name}.npy" for name in SITES}
    for seed, path in enumerate(sites.values()):
        np.save(path, np.random.default_rng(seed).normal(size=(20 + seed, 8)))
    return python_job(folder, TASK, settings), sites


@contextlib.contextmanager
def federation_of(root, sites):
    with contextlib.ExitStack() as stack:
        federation = stack.enter_context(RealFederation(root))
        federation.commands["coordinator"] = [
            sys.executable,
            str(Path(__file__).with_name("held_coordinator.py")),
        ]
        federation.populate(sites, NO_PRIVACY)
        federation.relays = {n: stack.enter_context(Relay(federation.port)) for n in sites}
        for name, relay in federation.relays.items():
            federation.redirect(name, f"127.0.0.1:{relay.port}")
        federation.start_all(*sites)
        yield federation


def schedule(seed, steps):
    """Each step meets each victim, given enough events, and a short run has every victim."""
    chooser = random.Random(seed)
    steps, victims = chooser.sample(steps, len(steps)), chooser.sample(VICTIMS, len(VICTIMS))
    for event in range(EVENTS):
        turn, place = divmod(event, len(steps))
        yield steps[place], victims[(turn + place) % len(victims)], chooser.choice(SITES)


def disturb(federation, job, seed, steps=STEPS):
    root, job_id, turns = federation.root, None, itertools.count()

    def run_to(step):
        nonlocal job_id
        (root / "next").write_text(f"{step}:{next(turns)}")
        (root / "held").unlink(missing_ok=True)
        (root / "next").replace(root / "hold")
        job_id = job_id or federation.send(job)
        eventually((root / "held").exists)

    def restart(name):
        federation.stop(name, kill=True)
        federation.start(name, wait=False)

    for step, victim, site in schedule(seed, steps):
        if step == "agreement":  # It comes only after a site has dropped out of an upload.
            run_to("all dealt")
            restart(SITES[SITES.index(site) - 1])
        run_to(step)
        if victim == "link":
            federation.relays[site].cut()
        elif victim == "worker":
            eventually(psutil.Process(federation.processes[site].pid).children)[0].kill()
        else:
            restart(site if victim == "daemon" else victim)
    (root / "hold").unlink()
    eventually(lambda: not run("server", "probe", federation.server, status=None).returncode)
    return job_id


def require_no_traceback(federation):
    for name in ("coordinator", *SITES):
        before, found, after = federation.log(name).partition("Traceback")
        assert not found, f"{name} logged:\n{before[-1000:]}{found}{after[:4000]}"


def test_without_privacy_chaos_ends_with_the_undisturbed_model(tmp_path):
    settings = f"""
        [training]
        algorithm = "fedavg"
        rounds = {EVENTS + 4}
        batch_size = 8
        learning_rate = 0.0005
        server_optimizer = "adam"
        server_learning_rate = 0.001
        validation = 0
        [privacy]
        unit = "none"
        [aggregation]
        min_sites = {len(SITES)}
    """
    job, sites = study(tmp_path, settings)
    with federation_of(tmp_path, sites) as federation:
        model, rounds = federation.results(disturb(federation, job, seed=1))
    assert [line["round"] for line in rounds] == list(range(1, EVENTS + 5))
    blindsum.simulate(job, sites, tmp_path / "calm", quiet=True)
    calm = safetensors.numpy.load_file(tmp_path / "calm" / MODEL_FILE)
    assert all(np.array_equal(model[name], calm[name]) for name in calm)
    require_no_traceback(federation)


def test_with_privacy_no_ledger_shows_less_than_the_coordinator_received(tmp_path):
    settings = "[training]\nrounds = 100000\nvalidation = 0\n[privacy]\nsample_rate = 0.1"
    job, sites = study(tmp_path, settings)
    with federation_of(tmp_path, sites) as federation:
        job_id = disturb(federation, job, seed=2, steps=[*STEPS, "agreement"])
        done = CoordinatorClient(federation.lead).status(job_id).rounds
        summary = federation.until(job_id, lambda summary: summary.rounds > done + 2)
        assert not summary.refusals
        federation.job("cancel", job_id)
        federation.stop("coordinator", kill=True)
        federation.start("coordinator")
        assert federation.status(job_id)["state"] == "cancelled"
    uploads = [json.loads(line) for line in (tmp_path / "uploads").read_text().splitlines()]
    assert max(Counter((site, number) for site, number, _ in uploads).values()) == 1
    for name in SITES:
        (account,) = federation.budget(name).accounts
        sent = [noise[TRAINING] for site, _, noise in uploads if site == name and TRAINING in noise]
        cost = compute_rdp(
            q=0.1, noise_multiplier=max(sent), steps=len(sent), orders=account.renyi_order
        )
        count = calibration_of(load_job(job)).count_noise
        least = cost + account.renyi_order / 2 / count**2
        print(f"{name}: {len(sent)} uploads cost {least:.6f}, ledger {account.training:.6f}")
        assert least * (1 - 1e-6) <= account.training <= account.rdp_budget
    require_no_traceback(federation)
