"""Two parties' set intersection, half overlapping, beside `pip install openmined-psi`."""

import argparse
import sys
import time
from pathlib import Path

import private_set_intersection.python as psi

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.parties import intersect


def ours(holder: list[str], other: list[str]) -> int:
    return len(intersect(holder, other)[1][0])


def openmined(holder: list[str], other: list[str]) -> int:
    """In its exact mode. It is ECDH too, on P-256."""
    client, server = psi.client.CreateWithNewKey(True), psi.server.CreateWithNewKey(True)
    setup = server.CreateSetupMessage(0.0, len(holder), other, psi.DataStructure.RAW)
    return len(client.GetIntersection(setup, server.ProcessRequest(client.CreateRequest(holder))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[100_000, 1_000_000])
    print("| IDs at each party | Blindsum, processor seconds | openmined-psi |\n|---|---|---|")
    for size in parser.parse_args().sizes:
        ids, cells = [f"customer{n}" for n in range(size + size // 2)], [f"{size:,}"]
        for contender in ours, openmined:
            began = time.process_time()
            if contender(ids[:size], ids[-size:]) != size - size // 2:
                raise RuntimeError(f"{contender.__name__} found the wrong intersection.")
            cells.append(f"{time.process_time() - began:.0f}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
