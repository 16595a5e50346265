import csv
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import BertConfig, BertModel

import blindsum

HERE = Path(__file__).parent  # The job brings config.json and tokenizer.json to each site.
CLASSES = "act", "animal", "artifact", "body", "food", "location", "person", "plant"
TOKENS = 16


class Classifier(nn.Module):
    """A frozen encoder with LoRA in its last two layers, and a new head on its mean output."""

    def __init__(self, encoder: BertModel, rank: int) -> None:
        super().__init__()
        adapters = LoraConfig(
            r=rank, lora_alpha=rank, target_modules=["query", "value"], layers_to_transform=[4, 5]
        )
        self.encoder = get_peft_model(encoder, adapters)
        self.head = nn.Linear(encoder.config.hidden_size, len(CLASSES))
        for tensor in self.head.parameters():
            nn.init.zeros_(tensor)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        # Given a 2-D mask, transformers branches on its values, which vmap cannot run.
        additive = torch.where(mask[:, None, None, :] == 1, 0.0, -1e9)
        states = self.encoder(input_ids=tokens, attention_mask=additive).last_hidden_state
        return self.head((states * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True))


class Definitions(blindsum.Task):
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
        # With one length for all, record privacy can compute many gradients at once.
        self.tokenizer.enable_truncation(TOKENS)
        self.tokenizer.enable_padding(length=TOKENS)

    def model(self) -> nn.Module:
        # A site downloads nothing: the job brings the weights.
        config = BertConfig.from_pretrained(HERE, attn_implementation="eager")
        return Classifier(BertModel(config, add_pooling_layer=False), self.rank)

    def data(self, path: Path) -> list[tuple[str, int]]:
        with path.open(encoding="utf-8", newline="") as file:
            return [(row["text"], CLASSES.index(row["label"])) for row in csv.DictReader(file)]

    def collate(self, examples: list[tuple[str, int]]) -> tuple[Tensor, Tensor, Tensor]:
        encoded = [self.tokenizer.encode(text) for text, _ in examples]
        return (
            torch.tensor([it.ids for it in encoded]),
            torch.tensor([it.attention_mask for it in encoded]),
            torch.tensor([label for _, label in examples]),
        )

    def loss(self, model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        tokens, mask, labels = batch
        return nn.functional.cross_entropy(model(tokens, mask), labels, reduction="none")

    def metrics(self, model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        tokens, mask, labels = batch
        return {"accuracy": model(tokens, mask).argmax(dim=1) == labels}
