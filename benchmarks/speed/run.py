"""A masked and noised round of Blindsum, beside Flower, NVIDIA FLARE and bare gRPC. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import releases
import rivals
from huge import round_trip
from ours import SMALL_NOISE, blindsum
from trial import Figures, Trial

MILLION = 10**6
# Sites, parameters and rounds.
SHAPES = [(4, 1000, 300), (4, MILLION, 30), (10, MILLION, 16), (4, 11 * MILLION, 8)]
SLOW_ROUNDS = 3
DELAY, STROKE_DELAY = 0.25, 0.1  # Seconds each way.
HOSPITALS = 460


Result = TypeVar("Result")


def measure(run: Callable[[Trial], Result], sites: int, size: int, rounds: int) -> Result:
    with tempfile.TemporaryDirectory(prefix="blindsum-speed-") as folder:
        trial = Trial(Path(folder), sites, size, rounds)
        try:
            return run(trial)
        finally:
            trial.stop()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def rounds(peers: Path) -> None:
    flower, flare = peers / "flower" / "bin", peers / "flare" / "bin"
    others = {
        "Blindsum, with little noise": partial(blindsum, sigma=SMALL_NOISE),
        "Floor, with masks and noise": partial(rivals.floor, private=True),
        "Flower, plain FedAvg": partial(rivals.flower, programs=flower),
        "FLARE, plain FedAvg": partial(rivals.flare, programs=flare, homomorphic=False),
    }
    header("Sites x parameters", "Contender", "Seconds a round", "Blindsum's ratio", "Server's MB")
    for sites, size, count in SHAPES:
        ours = measure(blindsum, sites, size, count)
        for name, run in {"Blindsum": None, **others}.items():
            if size >= MILLION or not name.endswith("FedAvg"):
                _compare(
                    f"{sites} x {size:,}",
                    name,
                    ours,
                    measure(run, sites, size, count) if run else ours,
                )


def secure(peers: Path) -> None:
    flower, flare = peers / "flower" / "bin", peers / "flare" / "bin"
    header("Sites x parameters", "Contender", "Seconds a round", "Blindsum's ratio", "Server's MB")
    ours = measure(blindsum, *SHAPES[1])
    for name, run in {
        "Flower, SecAgg+": partial(rivals.flower_secagg, programs=flower),
        "FLARE, homomorphic": partial(rivals.flare, programs=flare, homomorphic=True),
    }.items():
        _compare(f"4 x {MILLION:,}", name, ours, measure(run, 4, MILLION, SLOW_ROUNDS))


def wire(_: Path) -> None:
    near, far = (measure(partial(blindsum, delay=delay), 4, 1000, 12) for delay in (0.0, DELAY))
    header("Round trips a round", "Upload to float32, with TLS", "The same, with little noise")
    uploads = (
        measure(partial(blindsum, delay=0.0, sigma=sigma), 4, MILLION, 5).upload_ratio
        for sigma in (None, SMALL_NOISE)
    )
    row(f"{(far.seconds - near.seconds) / (2 * DELAY):.2f}", *(f"{it:.3f}" for it in uploads))


def growth(_: Path) -> None:
    header("Sites", "Parameters", "Seconds a round", "Coordinator's MB")
    for sites, millions in ((4, 11), (20, 11), (3, 11), (3, 110), (3, 150)):
        ours = measure(blindsum, sites, millions * MILLION, 4)
        row(sites, f"{millions}M", f"{ours.seconds:.3g}", f"{ours.server_megabytes:,.0f}")


def huge(_: Path) -> None:
    size = 2**29 + MILLION
    header("GiB in one tensor", "Seconds there and back, unchanged")
    row(f"{4 * size / 2**30:.3f}", f"{measure(round_trip, 1, size, 1):.0f}")


def steps(_: Path) -> None:
    from local import MODES, gradient_step

    header("Network", "Blindsum, ms", *(f"Opacus {mode}" for mode in MODES), "Ratio to the best")
    for network in ("MLP", "CNN"):
        ours, *theirs = gradient_step(network).values()
        row(network, *(f"{1000 * s:.0f}" for s in (ours, *theirs)), f"{ours / min(theirs):.2f}")


def tables(_: Path) -> None:
    from local import table_loading

    header("Privacy", "Seconds", "`read_csv`'s", "Ratio", "Added MB", "Seconds until ready")
    for unit in ("person", "record"):
        took = table_loading(MILLION, unit)
        times = (f"{took[name]:.2f}" for name in ("load", "read_csv"))
        ratio = f"{took['load'] / took['read_csv']:.1f}"
        row(unit, *times, ratio, f"{took['megabytes']:,.0f}", f"{took['prepare']:.1f}")


def stroke(peers: Path, source: Path) -> None:
    header("Work", "Seconds", f"Those of {releases.BASELINE}", "Ratio")
    both = releases.both(peers)

    def compare(name: str, now: float, before: float) -> None:
        row(name, f"{now:.0f}", f"{before:.0f}", f"{now / before:.2f}")

    relayed = partial(releases.stroke_job, source=source, delay=STROKE_DELAY)
    seconds = (measure(partial(relayed, release=release), 8, 0, 0) for release in both)
    compare("The default job, through a relay", *seconds)
    with ThreadPoolExecutor(2) as pool:  # These are processor seconds, so both can run at once.
        works = (partial(releases.hospitals, release=it, source=source) for it in both)
        seconds = pool.map(lambda work: measure(work, HOSPITALS, 0, 30), works)
        compare("Each hospital as a site, 30 rounds", *seconds)


def _compare(shape: str, name: str, ours: Figures, theirs: Figures) -> None:
    ratio = f"{ours.seconds / theirs.seconds:.2g}"
    row(shape, name, f"{theirs.seconds:.3g}", ratio, f"{theirs.server_megabytes:,.0f}")


def main() -> None:
    parts = {part.__name__: part for part in (rounds, secure, wire, growth, huge, steps, tables)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*parts, "stroke"], action="append")
    parser.add_argument("--peers", type=Path, default=Path("out/peers"), help="their environments")
    parser.add_argument("--stroke", type=Path, help="the folder of IST_corrected.csv")
    arguments = parser.parse_args()
    if arguments.stroke:
        parts["stroke"] = partial(stroke, source=arguments.stroke.absolute())
    elif "stroke" in (arguments.only or []):
        parser.error("that part needs --stroke")
    peers = arguments.peers.absolute()
    if "SPEED_ISOLATED" not in os.environ:
        for name, packages in rivals.PACKAGES.items():
            if not (peers / name).exists():
                venv.create(peers / name, with_pip=True)
            subprocess.run([peers / name / "bin" / "pip", "install", "-q", *packages], check=True)
        # FLARE points a socket at an outside address to learn its own. Here there is no outside.
        alone = [
            "unshare",
            "--net",
            "--map-root-user",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
        ]
        command = [*alone, "sh", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {"SPEED_ISOLATED": "1"})
    for name in arguments.only or parts:
        parts[name](peers)


if __name__ == "__main__":
    main()
