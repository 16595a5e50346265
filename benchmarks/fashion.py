"""Fashion-MNIST for the benchmarks that use it."""

import argparse

from harness import EXAMPLES, existing, module

EXAMPLE = EXAMPLES / "fashion-mnist"
files = module(EXAMPLE / "prepare.py")


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--data",
        type=existing,
        default="/usr/share/datasets/fashion-mnist",
        help="the folder of Fashion-MNIST's four *-ubyte.gz files (default: %(default)s)",
    )
    return made
