"""Answers the daemon's calls, one line each, until the daemon goes."""

import os
import queue
import socket
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np

from blindsum_client.executors.interface import Executor, Failure, WorkError
from blindsum_client.lifeline import Lifeline
from blindsum_client.worker.mapping import SharedBuffer
from blindsum_client.worker.wire import Call, Reply
from blindsum_common.runtime.allocator import importing


def main(temporary: Path) -> None:
    """Serve the daemon, and delete the folder of `temporary` files if the daemon goes first."""
    # The task's code may print or read as it likes without touching the daemon's pipes.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: _let_go(calls, replies))
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    lifeline = Lifeline(lambda: _listen(calls, lines), temporary)
    try:
        _serve(lines, replies)
    except BrokenPipeError:
        lifeline.exit(0)
    except Exception:
        lifeline.pause()
        raise


def _let_go(*pipes: BinaryIO) -> None:
    """Take the daemon's pipes from a forked child. The daemon waits until they are closed."""
    null = os.open(os.devnull, os.O_RDWR)
    for pipe in pipes:
        os.dup2(null, pipe.fileno(), inheritable=False)
    os.close(null)


def _listen(calls: BinaryIO, lines: queue.SimpleQueue[bytes]) -> None:
    for line in calls:
        if line.endswith(b"\n"):  # Otherwise the daemon died while it wrote this.
            lines.put(line)


def _serve(lines: queue.SimpleQueue[bytes], replies: BinaryIO) -> None:
    call = Call.model_validate_json(lines.get())
    if call.setup is None:
        raise ValueError("the first call brings the setup")
    with importing():
        from blindsum_client.executors.factory import make_executor

        executor = make_executor(call.setup)
    channel = socket.socket(fileno=call.channel)
    channel.set_inheritable(False)
    buffers = SharedBuffer(channel), SharedBuffer(channel)
    while True:
        replies.write(_answer(executor, call, *buffers).model_dump_json().encode() + b"\n")
        replies.flush()
        call = Call.model_validate_json(lines.get())


def _answer(executor: Executor, call: Call, inputs: SharedBuffer, result: SharedBuffer) -> Reply:
    try:
        if call.method == "prepare":
            return Reply(prepared=executor.prepare().bounded())
        if call.method == "commit":
            executor.commit()
        elif call.request:
            data = inputs.attach(call.segments[0], sum(call.inputs.values()))
            out = result.attach(call.segments[1], 8 * call.length).view(np.float64)
            for name, size in call.inputs.items():
                executor.load(name, data[:size])
                data = data[size:]
            executor.compute(call.request, out)
    except WorkError as error:
        return Reply(failure=Failure.of(error))
    return Reply()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
