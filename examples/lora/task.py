from collections.abc import Iterable
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import blindsum

PASSAGE = 64  # Tokens in one example.


class Lora(blindsum.Task):
    def __init__(self, base: str, rank: int) -> None:
        self.base, self.rank = base, rank

    def model(self) -> nn.Module:
        adapters = LoraConfig(r=self.rank, target_modules=["c_attn"], fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.base), adapters)

    def data(self, path: Path) -> TensorDataset:
        tokenizer = AutoTokenizer.from_pretrained(self.base)
        tokens = torch.tensor(tokenizer.encode(path.read_text(encoding="utf-8"), verbose=False))
        return TensorDataset(tokens.unfold(0, PASSAGE, PASSAGE))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        (tokens,) = batch
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits.flatten(0, 1)
        losses = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.view(len(tokens), -1).mean(dim=1)

    def optimizer(
        self, parameters: Iterable[nn.Parameter], learning_rate: float
    ) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, learning_rate)
