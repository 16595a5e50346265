"""Starting Blindsum as deployed: processes, mutual TLS, workers, ledgers and checkpoints."""

import contextlib
import dataclasses
import json
import math
import sys

import safetensors.numpy
import workload
from trial import HERE, Figures, Trial

from blindsum.jobs.remote import CoordinatorClient
from blindsum.jobs.results import write_results
from blindsum.simulation.federation import SimulatedFederation
from blindsum_common.job.spec import Job
from blindsum_common.results.summary import MODEL_FILE, ROUNDS_FILE, SUMMARY_FILE
from blindsum_common.secagg.layout import honest_sites

sys.path.append(str(HERE.parents[1] / "tests"))
from support.relay import Relay

COMMAND = [sys.executable, "-m", "blindsum"]
SMALL_NOISE = 0.01  # A multiplier under which the average shows clearly. It needs a wider ring.


def blindsum(trial: Trial, *, delay: float | None = None, sigma: float | None = None) -> Figures:
    """Run a masked job with site-level DP, at the default epsilon unless `sigma` is given.

    With a `delay` each way, sites dial through a relay that counts their bytes.
    """
    clip = 2 * workload.SPREAD * math.sqrt(trial.size)
    job = Job.model_validate(
        {
            "name": "speed",
            "dataset": "speed",
            "task": {"kind": "python", "entry": "task.py:Step", "options": {"size": trial.size}},
            "training": {"algorithm": "fedavg", "rounds": trial.rounds, "validation": 0},
            "privacy": {"unit": "site", "clip": clip, "noise_multiplier": sigma},
        }
    )
    data = {f"site{site}": trial.folder / f"{site}.txt" for site in range(trial.sites)}
    for site, path in enumerate(data.values()):
        path.write_text(str(site))
    simulated = SimulatedFederation(trial.folder, job, HERE, data)
    trial.port = simulated.server.settings.port
    trial.start([*COMMAND, "server", "run", simulated.server.path], server=True)
    with contextlib.nullcontext() if delay is None else Relay(trial.port, delay=delay) as relay:
        for site in simulated.sites.values():
            if relay:
                moved = site.membership.model_copy(update={"address": f"127.0.0.1:{relay.port}"})
                site.membership_file.write_text(moved.model_dump_json())
            trial.start([*COMMAND, "client", "run", site.path])
        remote = CoordinatorClient(simulated.analyst.path)
        job_id = remote.submit(simulated.submission)
        trial.wait(lambda: " rounds | " in trial.log(0)[-2000:])
    write_results(out := trial.folder / "results", remote.fetch(job_id))
    rounds = [json.loads(line) for line in (out / ROUNDS_FILE).read_text().splitlines()]
    if [line["sites"] for line in rounds] != [trial.sites] * trial.rounds:
        raise RuntimeError(f"Not every site was in every round:\n{trial.log(0)[-3000:]}")
    honest = honest_sites(job, trial.sites, all_or_nothing=True)
    sigma = json.loads((out / SUMMARY_FILE).read_text())["noise_multiplier"]
    figures = trial.figures(
        [line["seconds"] for line in rounds[1:]],
        safetensors.numpy.load_file(out / MODEL_FILE)["vector"] / trial.rounds,
        sigma * clip / math.sqrt(honest * trial.sites * trial.rounds),
    )
    floats = 4 * trial.size * trial.sites * trial.rounds
    return dataclasses.replace(figures, upload_ratio=relay and relay.bytes_up / floats)
