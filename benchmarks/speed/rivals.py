"""Starting the floor, Flower and FLARE, each as a real federation over TLS."""

import datetime
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import floor as floor_app
from trial import HERE, Figures, Trial, free_port

from blindsum_common.membership.identity import new_tls_key, private_pem
from blindsum_common.settings.toml_writing import to_toml
from blindsum_server.authority import Authority, pem

PACKAGES = {"flower": ["flwr==1.42.0"], "flare": ["nvflare==2.9.0", "tenseal"]}
# Both peers poll, by default once in a second or two. These intervals are in their favour.
FLOWER_POLL, FLARE_POLL = 0.25, 0.05


def floor(trial: Trial, *, private: bool) -> Figures:
    _certify(trial.folder)
    command = [sys.executable, HERE / "floor.py", "private" if private else "plain"]
    trial.start(command, server=True)
    for site in range(trial.sites):
        trial.start([*command, site])
    return trial.finish(private * floor_app.NOISE / (trial.sites * trial.rounds) ** 0.5)


def flower(trial: Trial, programs: Path) -> Figures:
    _certify(trial.folder)
    command, quiet = [programs / "python", HERE / "flower_app.py"], _flower_settings(programs)
    trial.start([*command, "server"], server=True, **quiet)
    for site in range(trial.sites):
        trial.start([*command, "site"], SPEED_SITE=str(site), **quiet)
    return trial.finish()


def flower_secagg(trial: Trial, programs: Path) -> Figures:
    _certify(folder := trial.folder)
    quiet, address = _flower_settings(programs), f"127.0.0.1:{trial.port}"
    authority, app = folder / "authority.crt", folder / "app"
    app.mkdir()
    shutil.copy(HERE / "flower_app.py", app)
    (app / "pyproject.toml").write_text(
        '[project]\nname = "speed"\nversion = "1.0.0"\n[tool.flwr.app]\npublisher = "speed"\n'
        'components = { serverapp = "flower_app:server_app", clientapp = "flower_app:site_app" }\n'
    )
    (folder / ".flwr").mkdir()
    superlink = {"address": address, "root-certificates": str(authority)}
    (folder / ".flwr" / "config.toml").write_text(to_toml({"superlink": {"speed": superlink}}))
    link = [programs / "flower-superlink", "--host", "127.0.0.1", "--port", trial.port]
    link += ["--ssl-ca-certfile", authority, "--ssl-certfile", folder / "server.crt"]
    link += ["--ssl-keyfile", folder / "server.key", "--disable-runtime-dependency-installation"]
    trial.start(link, server=True, **quiet)
    for site in range(trial.sites):
        node = [programs / "flower-supernode", "--superlink", address]
        node += ["--root-certificates", authority, "--host", "127.0.0.1", "--port", free_port()]
        trial.start(node, SPEED_SITE=str(site), FLWR_HOME=str(folder / f"node{site}"), **quiet)
    trial.call([programs / "flwr", "run", app, "speed"], **quiet)
    return trial.finish()


def flare(trial: Trial, programs: Path, *, homomorphic: bool) -> Figures:
    admin, names = "admin@speed.test", [f"site{site}" for site in range(trial.sites)]
    builders = [_part("lighter.impl.workspace.WorkspaceBuilder")]
    builders += [
        _part("lighter.impl.static_file.StaticFileBuilder", config_folder="config", scheme="http")
    ]
    builders += [_part("lighter.impl.he.HEBuilder")] * homomorphic
    builders += map(
        _part, ["lighter.impl.cert.CertBuilder", "lighter.impl.signature.SignatureBuilder"]
    )
    members = [{"name": name, "type": "client"} for name in names]
    members.append({"name": "localhost", "type": "server", "fed_learn_port": trial.port})
    members.append({"name": admin, "type": "admin", "role": "project_admin"})
    project = {"api_version": 3, "name": "speed", "description": "", "builders": builders}
    _write(
        trial.folder / "project.yml",
        project | {"participants": [m | {"org": "speed"} for m in members]},
    )
    trial.call([programs / "nvflare", "provision", "-p", "project.yml", "-w", "."])
    kits = trial.folder / "speed" / "prod_00"
    resources = kits / "localhost" / "local" / "resources.json.default"
    resources.write_text(resources.read_text().replace("/tmp/nvflare", str(trial.folder)))
    for name in ("localhost", *names):
        side = "client" if name in names else "server"
        command = [programs / "python", "-u", "-m", f"nvflare.private.fed.app.{side}.{side}_train"]
        command += ["-m", kits / name, "-s", f"fed_{side}.json", "--set", "secure_train=true"]
        command += ["org=speed", "config_folder=config", *[f"uid={name}"] * (name in names)]
        trial.start(command, server=side == "server", cwd=kits / name)
    trial.wait(lambda: f"Total clients: {trial.sites}" in trial.log(0))
    job = _flare_job(trial, homomorphic)
    trial.call([programs / "python", HERE / "flare_app.py", admin, kits / admin, job])
    return trial.finish()


def _flare_job(trial: Trial, homomorphic: bool) -> Path:
    job, flows, he = trial.folder / "job", "app_common.workflows", "app_opt.he"
    shared = {
        "num_rounds": trial.rounds + 1,
        "persistor_id": "clock",
        "task_check_period": FLARE_POLL,
    }
    components = {"clock": {"path": "flare_app.Clock"}}
    site = {"executors": [{"tasks": ["train"], "executor": {"path": "flare_app.Site"}}]}
    flow = _part(f"{flows}.fedavg.FedAvg", num_clients=trial.sites, **shared)
    if homomorphic:
        shared |= {"aggregator_id": "adder", "shareable_generator_id": "sender"}
        shared |= {"min_clients": trial.sites, "wait_time_after_min_received": 0}
        flow = _part(f"{flows}.scatter_and_gather.ScatterAndGather", **shared)
        adder = f"{he}.intime_accumulate_model_aggregator.HEInTimeAccumulateWeightedAggregator"
        components["adder"] = _part(adder, expected_data_kind="WEIGHTS", weigh_by_local_iter=False)
        components["sender"] = _part(f"{he}.model_shareable_generator.HEModelShareableGenerator")
        for key, path in {
            "task_data_filters": f"{he}.model_decryptor.HEModelDecryptor",
            "task_result_filters": f"{he}.model_encryptor.HEModelEncryptor",
        }.items():
            site[key] = [{"tasks": ["train"], "filters": [_part(path)]}]
    server = {
        "server": {"task_request_interval": FLARE_POLL},
        "workflows": [flow | {"id": "flow"}],
        "components": [part | {"id": name} for name, part in components.items()],
    }
    for side, settings in (("server", server), ("client", site)):
        _write(job / "app" / "config" / f"config_fed_{side}.json", settings | {"format_version": 2})
    (job / "app" / "custom").mkdir()
    shutil.copy(HERE / "flare_app.py", job / "app" / "custom")
    meta = {"name": "speed", "deploy_map": {"app": ["@ALL"]}, "resource_spec": {}}
    _write(job / "meta.json", meta | {"min_clients": trial.sites})
    return job


def _part(path: str, **arguments: object) -> dict[str, Any]:
    return {"path": f"nvflare.{path}", "args": arguments}


def _write(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def _flower_settings(programs: Path) -> dict[str, str]:
    return {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": str(FLOWER_POLL),
    }


def _certify(folder: Path) -> None:
    authority, key = Authority.create(), new_tls_key()
    certificate = authority.for_server(["127.0.0.1"], key.public_key(), datetime.timedelta(days=1))
    (folder / "authority.crt").write_bytes(pem(authority.certificate))
    (folder / "server.crt").write_bytes(pem(certificate))
    (folder / "server.key").write_bytes(private_pem(key))
