"""Deal three speakers of Tiny Shakespeare to three sites, and keep a fourth for the test."""

import argparse
from pathlib import Path

SITES = {"gloucester": "GLOUCESTER", "vincentio": "DUKE VINCENTIO", "richard": "KING RICHARD II"}
TEST = "ROMEO"


def prepare(source: Path, out: Path) -> dict[str, Path]:
    """Returns each site's file."""
    speeches = [speech.strip() for speech in source.read_text(encoding="utf-8").split("\n\n")]

    def write(path: Path, speaker: str) -> Path:
        own = [speech for speech in speeches if speech.startswith(f"{speaker}:\n")]
        if not own:
            raise ValueError(f"{source} has no speech by {speaker}, so it is not Tiny Shakespeare")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(own), encoding="utf-8")
        return path

    write(out / "test.txt", TEST)
    return {name: write(out / f"sites/{name}.txt", speaker) for name, speaker in SITES.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the text of Tiny Shakespeare")
    parser.add_argument("out", type=Path, help="where to write sites/ and test.txt")
    arguments = parser.parse_args()
    try:
        print(*prepare(arguments.source, arguments.out).values(), sep="\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))
