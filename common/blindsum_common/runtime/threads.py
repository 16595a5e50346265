"""Keeping long passes off the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from blindsum_common.arrays import STRIDE

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


async def off_loop(size: int, work: Callable[[*Arguments], Result], *given: *Arguments) -> Result:
    """On a thread, unless `size`, in values, is so small that the hand-over would cost more."""
    return await asyncio.to_thread(work, *given) if size > STRIDE else work(*given)
