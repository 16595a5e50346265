"""A federation of real processes on this machine, for trying a whole study from Python.

Unlike a simulation's, its sites have the default policy and keep one ledger over all jobs.
"""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from blindsum.api.federation import Federation
from blindsum.api.options import form_options
from blindsum.jobs.remote import CoordinatorClient
from blindsum.simulation import processes
from blindsum.simulation.federation import enrol, free_port
from blindsum.site.datasets import SiteDatasets
from blindsum.tables import TableSource, table_file
from blindsum_client.datasets.examining import Choices
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.pins import Pins, save_pins
from blindsum_client.privacy.ledger import Dataset
from blindsum_common.errors import BlindsumError, InputError
from blindsum_common.membership.identity import fingerprint
from blindsum_common.runtime.log import make_log
from blindsum_common.text import require_name
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store

LEAD = "lead"
MOST_SITES = 50  # Each has a daemon, and a worker for each job.
_ONLINE_SECONDS, _POLL_SECONDS = 120, 0.05


class LocalFederation(Federation):
    """A coordinator and its sites on this machine, as their analyst sees them."""

    def __init__(self, folders: Mapping[str, Path], log: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(folders[LEAD])
        self.folders = dict(folders)  # Each member's by name, for `connect` or the commands.
        self.log_file = log  # The log of the coordinator and of every daemon.
        self._stop = weakref.finalize(self, _close_if_owner, stack.pop_all(), os.getpid())

    def close(self) -> None:
        """Stop every process, and delete the members' folders with all jobs and ledgers."""
        self._stop()

    def _remote(self) -> CoordinatorClient:
        if not self._stop.alive:
            raise InputError("This local federation was closed, with its jobs. Start another.")
        return super()._remote()


def local_federation(
    sites: Mapping[str, TableSource],
    *,
    dataset: str,
    epsilon: float = 10.0,
    delta: float = 1e-4,
    person: str | None = None,
    one_row_each: bool = False,
    form: Mapping[str, Any] | None = None,
) -> LocalFederation:
    """Start a coordinator, and a daemon for each name and path or table in `sites`.

    Each site offers its data as `dataset`, with a lifetime budget of `epsilon` and `delta`, and has
    confirmed the others. The other options are those of `client add`.
    """
    _check(sites, dataset, epsilon, delta)
    choices = Choices(form_options(form), person, one_row_each)
    header = None if choices.form.columns is None else [*choices.form.columns]
    offered = Dataset(dataset, None, person, header, epsilon, delta)
    with contextlib.ExitStack() as stack:
        root = Path(tempfile.mkdtemp(prefix="blindsum-"))
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        server, members = _enrol(root, [*map(str, sites)])
        for name, data in sites.items():
            _offer(members[str(name)], offered, data, choices)
        folders = {name: folder.path for name, folder in members.items()}
        log = root / "federation.log"
        _start(server, folders, log, stack)
        return LocalFederation(folders, log, stack)


def _check(sites: Mapping[str, TableSource], dataset: str, epsilon: float, delta: float) -> None:
    if not (isinstance(sites, Mapping) and 0 < len(sites) <= MOST_SITES):
        raise InputError(
            f"Give a dict of 1 to {MOST_SITES} sites' names and their paths or tables. "
            "For more sites, use simulate."
        )
    names = [require_name(str(name), "a site").casefold() for name in sites]
    if len({*names, LEAD}) <= len(names):
        raise InputError(f'Give each site a name of its own, other than the analyst\'s "{LEAD}".')
    require_name(dataset, "a dataset")
    if not (0 < epsilon <= 1e9 and 0 < delta < 1):
        raise InputError("A budget needs an epsilon above 0, and a delta between 0 and 1.")


def _enrol(root: Path, sites: list[str]) -> tuple[ServerFolder, dict[str, MemberFolder]]:
    """Make the folders of the coordinator and its members. Every site confirms the others."""
    server = ServerFolder(root / "coordinator")
    server.create(["127.0.0.1"], free_port())
    engine = open_store(server)
    try:
        registry = Registry(server, engine)
        lead = enrol(registry, root / LEAD, LEAD, "analyst")
        folders = {
            name: enrol(registry, root / f"site-{index}", name, "site")
            for index, name in enumerate(sites)
        }
    finally:
        engine.dispose()
    keys = {name: fingerprint(folder.identity().public) for name, folder in folders.items()}
    for folder in folders.values():
        save_pins(folder.pins, Pins(peers=keys, exclusive=False))
    return server, {LEAD: lead, **folders}


def _offer(site: MemberFolder, dataset: Dataset, data: TableSource, choices: Choices) -> None:
    """Register a site's data, as `client add` does. A table gets a file in the site's folder."""
    name = site.membership.name
    with table_file(data, f"the table of site {name}") as path:
        if not path.exists():
            raise InputError(f"The data of site {name}, {path}, do not exist. Check the path.")
        if not isinstance(data, str | os.PathLike):
            path = Path(shutil.move(path, site.path / path.name))
    datasets = SiteDatasets(site.path)
    try:
        datasets.enter(replace(dataset, path=str(path.absolute())), choices, other_people=False)
    except InputError as error:
        raise InputError(f"Site {name}: {error}") from None
    finally:
        datasets.ledger.close()


def _start(
    server: ServerFolder, folders: Mapping[str, Path], log: Path, stack: contextlib.ExitStack
) -> None:
    """Start the processes, which `stack` then stops, and wait until every site is online."""
    sites = {name: folder for name, folder in folders.items() if name != LEAD}
    file = stack.enter_context(log.open("a", encoding="utf-8"))
    try:
        stack.enter_context(processes.running(server.path, sites, make_log(file), stderr=file))
    except processes.StartError as error:
        raise BlindsumError(f"{_last_lines(log)}\n{error}") from None
    remote, deadline = CoordinatorClient(folders[LEAD]), time.monotonic() + _ONLINE_SECONDS
    while offline := [it["name"] for it in remote.sites() if not it["online"]]:
        if time.monotonic() > deadline:
            raise BlindsumError(f"{_last_lines(log)}\n{offline[0]} did not come online.")
        time.sleep(_POLL_SECONDS)


def _last_lines(log: Path) -> str:
    return "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-20:])


def _close_if_owner(stack: contextlib.ExitStack, owner: int) -> None:
    """Stop a federation, unless this is a forked copy of the process that started it."""
    if os.getpid() == owner:
        stack.close()
