"""Keeping the coordinator's signed list of revoked keys, which it needs back after a restore."""

import asyncio
import contextlib
from typing import Any

import grpc

from blindsum_client.folder import MemberFolder
from blindsum_common.errors import StorageError
from blindsum_common.runtime.log import Log
from blindsum_common.storage.files import write_file
from blindsum_common.v1.coordinator_pb2 import WatchRevocationsRequest
from blindsum_common.v1.coordinator_pb2_grpc import CoordinatorServiceStub

_RETRY_SECONDS = 5.0


async def keep_revocations(stub: CoordinatorServiceStub, folder: MemberFolder, log: Log) -> None:
    """Present the stored list, and store each one that comes back, until this is cancelled."""
    last_problem = ""
    while True:
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):  # The site's own stream reports those.
                await _exchange(stub, folder)
        except (StorageError, OSError) as error:
            if str(error) != last_problem:
                log.warning(f"cannot keep the list of revoked members: {error}")
            last_problem = str(error)
        await asyncio.sleep(_RETRY_SECONDS)


async def _exchange(stub: CoordinatorServiceStub, folder: MemberFolder) -> None:
    path = folder.revocations
    stored = path.read_bytes() if path.exists() else b""
    # The stub's annotations are those of a blocking channel.
    call: Any = stub.WatchRevocations(WatchRevocationsRequest(signed_list=stored))
    try:
        async for response in call:
            if response.signed_list != stored:
                stored = response.signed_list
                write_file(path, stored)
    finally:
        call.cancel()
