"""Answers the daemon's calls, one line each, until the daemon goes."""

import os
import queue
import sys
import threading
from typing import BinaryIO

import numpy as np

from blindsum_client.executors.interface import Executor, Failure, WorkError
from blindsum_client.worker.mapping import MappedFile
from blindsum_client.worker.wire import Call, Reply
from blindsum_common.runtime.allocator import importing


def main() -> None:
    # The task's code may print or read as it likes without touching the daemon's pipes.
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(calls, lines), daemon=True).start()

    call = Call.model_validate_json(lines.get())
    if call.setup is None:
        raise ValueError("the first call brings the setup")
    with importing():
        from blindsum_client.executors.factory import make_executor

        executor = make_executor(call.setup)
    files = [*map(MappedFile, call.files)]
    while True:
        replies.write(_answer(executor, call, *files).model_dump_json().encode() + b"\n")
        replies.flush()
        call = Call.model_validate_json(lines.get())


def _listen(calls: BinaryIO, lines: queue.SimpleQueue[bytes]) -> None:
    for line in calls:
        lines.put(line)
    os._exit(0)  # Even in the middle of training: nobody is left to take the result.


def _answer(executor: Executor, call: Call, inputs: MappedFile, result: MappedFile) -> Reply:
    try:
        if call.method == "prepare":
            return Reply(prepared=executor.prepare().bounded())
        if call.method == "commit":
            executor.commit()
        elif call.request:
            data = inputs.first(sum(call.inputs.values()))
            for name, size in call.inputs.items():
                executor.load(name, data[:size])
                data = data[size:]
            executor.compute(call.request, result.first(8 * call.length).view(np.float64))
    except WorkError as error:
        return Reply(failure=Failure.of(error))
    return Reply()


if __name__ == "__main__":
    main()
