"""Starting the other ranks, and forming a process group with them."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist

from blindsum_client.executors.interface import Setup, WorkError
from blindsum_client.executors.pytorch.opening import OpenedTask
from blindsum_client.executors.pytorch.ranks import wire
from blindsum_client.executors.pytorch.ranks.fitness import data_digest
from blindsum_common.privacy.randomness import KEY_BYTES

_COMMAND = [sys.executable, "-P", "-m", "blindsum_client.ranks"]
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 5
_LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")


def launch(setup: Setup, opened: OpenedTask, stack: contextlib.ExitStack) -> bool:
    """Start the other ranks and join them in a process group.

    Returns False, without joining, if their data differ from this rank's. Closing `stack` ends
    them.
    """
    ranks, device = setup.ranks, opened.context.device
    on_gpu = device.type == "cuda"
    if on_gpu and device.index + ranks.local > (found := torch.cuda.device_count()):
        raise WorkError(
            "crash",
            f"ranks.local is {ranks.local}, from {device} on, but torch finds {found} GPUs.",
        )
    store, place = _store(setup, stack)
    files = filter(Path.is_file, setup.code.rglob("*"))
    code = {file.relative_to(setup.code).as_posix(): file.read_bytes().hex() for file in files}
    # Only rank 0 needs to know which units are held out.
    redacted = setup.model_copy(update={"split_key": "00" * KEY_BYTES})
    processes = {}
    seed = secrets.randbits(256)
    for rank, command in enumerate([_COMMAND] * (ranks.local - 1) + ranks.remote, 1):
        processes[rank] = process = subprocess.Popen(command, stdin=subprocess.PIPE)
        stack.callback(_end, process)
        is_local = rank < ranks.local
        own = f"cuda:{device.index + rank if is_local else 0}" if on_gpu else "cpu"
        sent = None if is_local else code
        greeting = wire.RankSettings(
            seed=seed,
            setup=redacted.model_copy(update={"device": own}),
            code=sent,
            rank=rank,
            store=place,
        )
        _greet(process, greeting)
    own_digest = data_digest(opened, seed)
    keys = [wire.ready_key(rank) for rank in processes]
    _await(lambda: store.check(keys), processes)
    if any(store.get(key).decode() != own_digest for key in keys):
        return False
    # In a thread, since joining would wait for ever for a rank that has crashed.
    joining = ThreadPoolExecutor(1).submit(wire.join, store, 0, ranks.size, device)
    _await(joining.done, processes)
    joining.result()
    stack.callback(dist.destroy_process_group)
    return True


def _await(done: Callable[[], bool], processes: Mapping[int, subprocess.Popen[bytes]]) -> None:
    """Wait until `done()` is true, or raise WorkError if a rank exits first."""
    while not done():
        for rank, process in processes.items():
            if (status := process.poll()) is not None:
                raise WorkError(
                    "crash",
                    f"Rank {rank} ended with status {status} before it was ready. "
                    "What it printed is on the daemon's standard error.",
                )
        time.sleep(_POLL_SECONDS)


def _store(setup: Setup, stack: contextlib.ExitStack) -> tuple[dist.Store, Path | tuple[str, int]]:
    """Create the store at which the ranks meet, and return it with its path or address."""
    ranks = setup.ranks
    if ranks.remote and ranks.address:
        if sys.platform == "win32":  # There, torch cannot be handed a socket that listens.
            raise WorkError("crash", "Windows cannot lead other machines. Remove ranks.remote.")
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in ranks.address else socket.AF_INET
        listener = socket.create_server((ranks.address, 0), family=family)
        place = ranks.address, int(listener.getsockname()[1])
        return dist.TCPStore(*place, is_master=True, master_listen_fd=listener.detach()), place
    os.environ.update(GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK)
    # Windows cannot delete the file while a rank has it open. It then goes with the job's folder.
    folder = tempfile.TemporaryDirectory(
        prefix="ranks-", dir=setup.state.parent, ignore_cleanup_errors=True
    )
    path = Path(stack.enter_context(folder), "store")
    return dist.FileStore(str(path)), path


def _greet(process: subprocess.Popen[bytes], greeting: wire.RankSettings) -> None:
    """Send a new rank its settings on its standard input."""
    with contextlib.suppress(OSError):  # `_await` reports a rank that has exited.
        if process.stdin:
            process.stdin.write(greeting.model_dump_json().encode() + b"\n")
            process.stdin.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.communicate(timeout=_EXIT_SECONDS)  # Closes its input.
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
