"""The files in deploy/ against the real command, and against their own tools where installed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main

from blindsum.cli.main import app
from blindsum_server.folder import ServerFolder

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
UNITS = sorted(DEPLOY.glob("systemd/*.service"))
WITH_COMMANDS = [
    *UNITS,
    DEPLOY / "compose.yaml",
    DEPLOY / "kubernetes/coordinator/deployment.yaml",
    DEPLOY / "kubernetes/site/deployment.yaml",
    ROOT / "docs/how-to/deployment.md",
]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def relative(path):
    return str(path.relative_to(ROOT))


def tool(name, *words, **options):
    if shutil.which(name) is None:
        pytest.skip(f"needs {name}")
    return subprocess.run([name, *map(str, words)], capture_output=True, text=True, **options)


def scripts(path):
    """The folded scalars of a manifest, each as the one line that YAML makes of it."""
    blocks = re.finditer(r"^( *)- >-\n((?:\1  .*\n)+)", path.read_text(), re.MULTILINE)
    return [" ".join(block[2].split()) for block in blocks]


def command_lines(path):
    """The words after `blindsum`, wherever a file runs it."""
    text = re.sub(r"\\\n", "", path.read_text())
    for words in re.findall(r'\[(?:"CMD", )?"blindsum", (.*)\]', text):
        yield json.loads(f"[{words}]")
    for source in scripts(path) or [text]:
        source = re.sub(r"\$\{\w+:\+(.*)\}", r"\1", source).replace("$BLINDSUM_PORT", "8443")
        for line in re.findall(r"\bblindsum ((?:server|client) [^\n`']*)", source):
            yield shlex.split(line)


@pytest.mark.parametrize("path", WITH_COMMANDS, ids=relative)
def test_command_lines_parse(path):
    lines = list(command_lines(path))
    assert lines
    for group, name, *rest in lines:
        command = typer.main.get_command(app).commands[group].commands[name]
        assert command.make_context(name, rest).params["folder"]


def test_coordinator_pod_makes_its_authority_once(tmp_path):
    (script,) = scripts(DEPLOY / "kubernetes/coordinator/deployment.yaml")
    script = script.replace("/var/lib/blindsum", shlex.quote(str(tmp_path)))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "BLINDSUM_HOST": "fl.example.org",
        "BLINDSUM_PORT": "443",
        "BLINDSUM_DATABASE": "",
    }
    folder, authorities = ServerFolder(tmp_path / "coordinator"), set()
    for _ in range(2):
        started = tool("sh", "-ec", script, env=environment)
        assert started.returncode == 0, started.stderr
        authorities.add(folder.authority_file.read_bytes())
    assert len(authorities) == 1
    assert (folder.settings.address, folder.settings.bind) == ("fl.example.org:443", "[::]:8443")


def test_image_is_given_every_package_and_no_more_than_sources():
    rules = [r for r in (ROOT / ".dockerignore").read_text().splitlines() if r[:1] in "*!"]
    admitted = {rule[1:] for rule in rules if rule.startswith("!")}
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert rules[0] == "*"
    assert {package.partition("/")[0] for package in packages} <= admitted
    assert all((ROOT / name).exists() for name in admitted)


def test_the_coordinators_project_is_the_main_one_with_fewer_libraries():
    given = tomllib.loads((ROOT / "server/pyproject.toml").read_text())
    own, main = given["project"], PROJECT["project"]
    for key in ("name", "version", "requires-python", "scripts"):
        assert own[key] == main[key]
    assert set(own["dependencies"]) < set(main["dependencies"])
    for extra, libraries in own["optional-dependencies"].items():
        assert libraries == main["optional-dependencies"][extra]
    included = given["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {(ROOT / "server" / it).resolve() for it in included} == {ROOT / it for it in packages}


def test_image_tags_follow_the_version():
    files = [DEPLOY / "Dockerfile", *DEPLOY.rglob("*.yaml"), ROOT / "docs/how-to/deployment.md"]
    text = "".join(path.read_text() for path in files)
    tags = re.findall(r"(?:blindsum(?:-coordinator)?:|newTag: )(\d[\w.]*)", text)
    assert set(tags) == {PROJECT["project"]["version"]}


def test_wheelhouse_is_never_mixed_with_an_older_one(tmp_path):
    (tmp_path / "old.whl").touch()
    done = tool("sh", DEPLOY / "wheelhouse.sh", tmp_path, env=os.environ | {"PYTHON": "false"})
    assert (done.returncode, "is not empty" in done.stderr) == (2, True)


def test_wheelhouse_does_not_fall_back_to_the_cuda_build(tmp_path):
    environment = os.environ | {"PYTHON": "false", "TORCH_BUILD": ""}
    done = tool("sh", DEPLOY / "wheelhouse.sh", tmp_path, env=environment)
    assert (done.returncode, "TORCH_INDEX_URL" in done.stderr) == (2, True)


@pytest.mark.parametrize("unit", UNITS, ids=relative)
def test_unit_is_valid_and_hardened(unit, tmp_path):
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace("/opt/blindsum/bin/blindsum", sys.executable))
    verified = tool("systemd-analyze", "verify", copy)
    # An unknown key is only a warning.
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr
    rated = tool("systemd-analyze", "security", "--offline=true", "--threshold=20", copy)
    assert rated.returncode == 0, rated.stdout + rated.stderr


@pytest.mark.parametrize(("profile", "more"), [("", set()), ("postgres", {"postgres"})])
def test_compose_publishes_only_the_coordinator(profile, more):
    words = "--file", DEPLOY / "compose.yaml", "config", "--format", "json"
    done = tool("docker-compose", *words, env=os.environ | {"COMPOSE_PROFILES": profile})
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    assert set(services) == {"coordinator", "site"} | more
    assert [name for name, service in services.items() if "ports" in service] == ["coordinator"]
    volumes = json.loads(done.stdout)["volumes"]
    assert set(volumes) >= set(services)
    assert all(volume["external"] for volume in volumes.values())


@pytest.mark.parametrize(
    ("folder", "probes"),
    [
        ("coordinator", {"startup", "readiness", "liveness"}),
        ("standby", {"readiness"}),
        ("site", {"readiness"}),
    ],
)
def test_only_a_lone_coordinator_is_restarted_for_failing_its_probe(folder, probes):
    done = tool("kubectl", "kustomize", DEPLOY / "kubernetes" / folder)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\w+)Probe:", done.stdout)) == probes
    assert "claimName: blindsum-" in done.stdout
    assert "kind: PersistentVolumeClaim" not in done.stdout  # Deleting these must leave it.
