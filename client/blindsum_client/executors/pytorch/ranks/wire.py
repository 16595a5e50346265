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


class Greeting(Message):
    """The one line on a rank's standard input. The rank ends when that input does."""

    seed: int  # For `data_digest`.
    setup: Setup
    code: dict[str, str] | None  # For another machine: the approved files, in hexadecimal.
    rank: int
    gpu: int | None
    store: Path | tuple[str, int]


class Order(Message):
    """Units, as in `Units`, whose gradients a rank is to add up."""

    examples: list[int]
    starts: list[int]
    bound: float | None  # For each unit's gradient, under record or person privacy.
    seed: int | None  # None means a secret one.
    everything: bool  # Whether frozen tensors follow, and not only the trainable ones.


class Outcome(Message):
    failure: Failure | None = None


def ready_key(rank: int) -> str:
    return f"ready/{rank}"


def join(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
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
