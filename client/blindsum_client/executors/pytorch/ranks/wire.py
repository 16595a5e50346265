"""What passes between ranks: JSON and raw tensors. Nothing is unpickled."""

from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from blindsum_client.executors.interface import Failure, Message, Setup

# Ranks wait for as long as the job lasts. The daemon keeps the time limit on their work.
PATIENCE = timedelta(days=365)
M = TypeVar("M", bound=Message)


class RankSettings(Message):
    """A new rank's settings, sent as one line on its standard input.

    The rank exits when that input is closed.
    """

    seed: int  # For `data_digest`.
    setup: Setup
    code: dict[str, str] | None  # For another machine: the approved files, in hexadecimal.
    rank: int
    store: Path | tuple[str, int]


class RankRequest(Message):
    """Rank 0's request that a rank add up the gradients of some units, laid out as in `Units`."""

    examples: list[int]
    starts: list[int]
    bound: float | None  # The clipping norm of each unit's gradient. None means no clipping.
    seats: int  # Among which this rank places the examples that it clips.
    seed: int | None  # None means a secret one.
    everything: bool  # Whether all tensors are broadcast next, and not only the trainable ones.


class RankReply(Message):
    """A rank's reply to an order. The sum itself is reduced separately, as a tensor."""

    failure: Failure | None = None


def ready_key(rank: int) -> str:
    """Return the store's key under which a rank posts its data digest once it is ready."""
    return f"ready/{rank}"


def join(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    with_nccl = device.type == "cuda" and dist.is_nccl_available()  # Only Linux has it.
    backend = "cpu:gloo,cuda:nccl" if with_nccl else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)


def send(message: Message, rank: int) -> None:
    data = torch.frombuffer(bytearray(message.model_dump_json().encode()), dtype=torch.uint8)
    dist.send(torch.tensor([len(data)]), rank)
    dist.send(data, rank)


def receive(kind: type[M], rank: int) -> M:
    length = torch.zeros(1, dtype=torch.int64)
    dist.recv(length, rank)
    data = torch.empty(int(length), dtype=torch.uint8)
    dist.recv(data, rank)
    return kind.model_validate_json(data.numpy().tobytes())


@torch.no_grad()
def broadcast(tensors: list[torch.Tensor]) -> None:
    """Give every rank rank 0's values. They go as bytes, since backends lack some types."""
    parts = [tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in tensors]
    data = torch.cat(parts)
    dist.broadcast(data, 0)
    if dist.get_rank():
        for tensor, part in zip(tensors, data.split([*map(len, parts)]), strict=True):
            tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
