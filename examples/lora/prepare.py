"""Deal WordNet's definitions of nouns to three sites, and write a job with a pretrained MiniLM."""

import argparse
import csv
import runpy
import shutil
import zlib
from pathlib import Path

HERE = Path(__file__).parent
BASE = "sentence-transformers/all-MiniLM-L6-v2"
# Eight of WordNet's categories, by the number of their lexicographer file.
CLASSES = {4: "act", 5: "animal", 6: "artifact", 8: "body"}
CLASSES |= {13: "food", 15: "location", 18: "person", 20: "plant"}
# How many definitions of each category go to each file.
SHARES = {
    "test": 250,
    "validation": 60,
    "sites/site0": 190,
    "sites/site1": 190,
    "sites/site2": 190,
}


def definitions(source: Path) -> dict[str, list[str]]:
    """The distinct definitions of each category, in a fixed but shuffled order."""
    labels = {}
    for line in (source / "data.noun").read_text(encoding="utf-8").splitlines():
        fields, found, gloss = line.partition(" | ")
        if found and (label := CLASSES.get(int(fields.split()[1]))):
            labels[gloss.partition('; "')[0].strip()] = label  # Examples of use follow in quotes.
    texts = sorted(labels, key=lambda text: zlib.crc32(text.encode()))
    return {label: [text for text in texts if labels[text] == label] for label in CLASSES.values()}


def deal(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's file."""
    texts, start = definitions(source), 0
    if min(map(len, texts.values())) < sum(SHARES.values()):
        raise ValueError(f"{source} has too few definitions, so it is not WordNet 3")
    (out / "sites").mkdir(parents=True, exist_ok=True)
    for name, count in SHARES.items():
        rows = [(texts[label][n], label) for n in range(start, start + count) for label in texts]
        with (out / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
        start += count
    return {path.stem: path for path in sorted(out.glob("sites/*.csv"))}


def write_job(folder: Path) -> Path:
    """Download the model, and put it beside a copy of the job. Only the study's lead does."""
    from safetensors.torch import save_file
    from transformers import AutoTokenizer, BertModel

    folder.mkdir(parents=True, exist_ok=True)
    encoder = BertModel.from_pretrained(BASE, add_pooling_layer=False)
    encoder.config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(BASE).backend_tokenizer.save(str(folder / "tokenizer.json"))
    # peft renames the layers that it wraps. The frozen tensors do not depend on the rank.
    model = runpy.run_path(str(HERE / "task.py"))["Classifier"](encoder, rank=1)
    frozen = {name: tensor for name, tensor in model.named_parameters() if not tensor.requires_grad}
    save_file(frozen, folder / "pretrained.safetensors")
    shutil.copy(HERE / "task.py", folder)
    return Path(shutil.copy(HERE / "job.toml", folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds WordNet's data.noun")
    parser.add_argument("out", type=Path, help="where to write sites/, job/ and the held-out rows")
    arguments = parser.parse_args()
    try:
        sites = deal(arguments.source, arguments.out)
        print(*sites.values(), write_job(arguments.out / "job"), sep="\n")
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Run: pip install transformers peft")
    except (OSError, ValueError) as error:
        parser.error(str(error))
