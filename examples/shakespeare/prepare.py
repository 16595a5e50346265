"""Give each speaker of Tiny Shakespeare a device, but for some who are public or for testing."""

import argparse
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

# As in task.py: the number of known words, and how many words a prediction sees.
WORDS, CONTEXT = 250, 2
UNKNOWN, START = WORDS, WORDS + 1
Speeches = list[list[str]]


def read(source: Path) -> dict[str, Speeches]:
    """Each speaker's speeches, as lower-case words without punctuation."""
    speakers = defaultdict(list)
    for block in source.read_text(encoding="utf-8").split("\n\n"):
        label, _, speech = block.strip().partition("\n")
        if label.endswith(":") and (words := re.findall(r"[a-z]+(?:'[a-z]+)*", speech.lower())):
            speakers[re.sub(r"\W+", "-", label[:-1].lower())].append(words)
    return dict(sorted(speakers.items()))


def write(path: Path, speeches: Speeches, vocabulary: list[str]) -> Path:
    """A row for each word: the words before it, and then itself."""
    numbers = {word: number for number, word in enumerate(vocabulary)}
    rows = []
    for speech in speeches:
        padded = [START] * CONTEXT + [numbers.get(word, UNKNOWN) for word in speech]
        rows += [padded[place : place + CONTEXT + 1] for place in range(len(speech))]
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({"rows": np.array(rows, np.int64)}, path)
    return path


def prepare(source: Path, out: Path) -> dict[str, Path]:
    """Returns each device's file. In order of name, of ten speakers one is public and one tests."""
    speakers = read(source)
    names = list(speakers)
    held = {"public": names[0::10], "test": names[5::10]}
    pooled = {
        part: [s for name in group for s in speakers.pop(name)] for part, group in held.items()
    }
    # Counted from the devices' own text, a vocabulary would give their words away.
    counts = Counter(word for speech in pooled["public"] for word in speech)
    if len(counts) < WORDS or not pooled["test"]:
        raise ValueError(f"{source} has too few speeches that start with a line such as ROMEO:")
    vocabulary = [word for word, _ in counts.most_common(WORDS)]
    for part, speeches in pooled.items():
        write(out / f"{part}.safetensors", speeches, vocabulary)
    (out / "vocabulary.txt").write_text("\n".join(vocabulary) + "\n", encoding="utf-8")
    return {
        name: write(out / f"sites/{name}.safetensors", speeches, vocabulary)
        for name, speeches in speakers.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the text file")
    parser.add_argument("out", type=Path, help="where to write sites/ and the held-out speakers")
    arguments = parser.parse_args()
    try:
        print(f"{len(prepare(arguments.source, arguments.out))} devices in {arguments.out}/sites")
    except (OSError, ValueError) as error:
        parser.error(str(error))
