"""Keeping long computations on arrays from blocking the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from blindsum_common.arrays import STRIDE

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


async def off_loop(size: int, work: Callable[[*Arguments], Result], *given: *Arguments) -> Result:
    """Run `work` on a thread, or inline if its `size`, in values, is too small to be worth one."""
    return await asyncio.to_thread(work, *given) if size > STRIDE else work(*given)
