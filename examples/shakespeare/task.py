from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import blindsum

# As in prepare.py. Two more numbers stand for an unknown word and the start of a speech.
WORDS, CONTEXT = 250, 2
WIDTH = 16


class NextWord(blindsum.Task):
    def model(self) -> nn.Module:
        """Small, since site-level noise grows with the number of weights."""
        scores = nn.Linear(CONTEXT * WIDTH, WORDS)
        nn.init.zeros_(scores.weight)
        # Words are numbered by frequency, so Zipf's law gives a start that costs no budget.
        scores.bias = nn.Parameter(-torch.arange(3.0, WORDS + 3).log())
        return nn.Sequential(nn.Embedding(WORDS + 2, WIDTH), nn.Flatten(), scores)

    def data(self, path: Path) -> TensorDataset:
        rows = load_file(path)["rows"]
        return TensorDataset(rows[:, :-1], rows[:, -1])

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        context, word = batch
        return nn.functional.cross_entropy(
            model(context), word, ignore_index=WORDS, reduction="none"
        )

    def metrics(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        """An unknown word is never predicted, so it always counts as a miss."""
        context, word = batch
        return {"accuracy": model(context).argmax(dim=1) == word}
