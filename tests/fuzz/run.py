"""Fuzz one of Blindsum's parsers with atheris. From the repository's root:

    .venv/bin/pip install --target /tmp/atheris atheris
    PYTHONPATH=tests:/tmp/atheris .venv/bin/python -m fuzz.run table --seconds 60

`--help` lists the targets. Any exception but the product's own errors is a finding, and so is a
crash, an input that takes over 10 seconds, or one that needs over 4 GB. The status is 1 if there
are any. The corpus grows in out/fuzz/TARGET/corpus, and each finding's input is left beside it in
findings/. Replay one with `--replay FILE`, which needs no atheris; then fix it, and add the input
to test_fuzz_findings.py.
"""

import argparse
import hashlib
import multiprocessing
import random
import re
import sys
import traceback
from pathlib import Path

# Random bytes seldom turn one well-formed value into another, so these replace whole words.
AWKWARD = [
    *b"0 -1 1 2 0.0 0.9 1e-320 1e-30 1e30 1e308 1e999 -1e999 nan inf NaN true null [] {}".split(),
    *b'"" "<x>" "\\ud800" "\\u0000" "1e9999999999999999999" [[]] [{}] 2020-01-01 A0 ZZZZZ9'.split(),
    *(b"%d" % number for number in (2**31, 2**32, 2**63, 2**64, 10**400)),
    *(b"9" * 5000, b"0x" + b"f" * 5000, b"[" * 400 + b"]" * 400, b"[" * 3000, b"a." * 1500 + b"a"),
]
WORD = re.compile(rb'"[^"\n]*"|[\w.+-]+')


def fuzz(name: str, folder: Path, seconds: int) -> None:
    import atheris

    with atheris.instrument_imports(include=["blindsum_common", "blindsum_client"]):
        from fuzz.targets import TARGETS, attempt

    for index, seed in enumerate(TARGETS[name].seeds()):
        (folder / "corpus" / f"seed-{index}").write_bytes(seed)
    seen = set()

    def one(data: bytes) -> None:
        try:
            attempt(name, data)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            if isinstance(error, KeyboardInterrupt):
                raise
            # Go on, so that one shallow fault does not hide the rest.
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{type(error).__name__} {place.filename}:{place.lineno}"
            if where not in seen:
                seen.add(where)
                traceback.print_exc()
                label = f"{type(error).__name__}-{hashlib.sha256(where.encode()).hexdigest()[:8]}"
                (folder / "findings" / label).write_bytes(data)

    def mutate(data: bytes, limit: int, seed: int) -> bytes:
        chance = random.Random(seed)
        if chance.random() < 0.4 and (words := list(WORD.finditer(data))):
            old = chance.choice(words)
            new = chance.choice(AWKWARD) if chance.random() < 0.7 else chance.choice(words)[0]
            new = new.strip(b'"') if chance.random() < 0.3 else new
            return (data[: old.start()] + new + data[old.end() :])[:limit]
        return atheris.Mutate(data, limit)

    options = [
        *(f"-max_total_time={seconds}", "-timeout=10", "-rss_limit_mb=4096", "-max_len=16384"),
        *(f"-artifact_prefix={folder / 'findings'}/", "-print_final_stats=1", "-verbosity=0"),
    ]
    atheris.Setup([sys.argv[0], *options, str(folder / "corpus")], one, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> int:
    # Here, the product is imported as it is. The fuzzing process imports it anew, instrumented.
    from fuzz.targets import TARGETS, attempt

    parser = argparse.ArgumentParser(
        "python -m fuzz.run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("out/fuzz"))
    parser.add_argument("--replay", type=Path, metavar="FILE")
    given = parser.parse_args()
    if given.replay:
        print(attempt(given.target, given.replay.read_bytes()) or "Accepted.")
        return 0
    folder = given.out / given.target
    for part in ("corpus", "findings"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    # libFuzzer ends the process that it runs in.
    process = multiprocessing.get_context("spawn").Process(
        target=fuzz, args=(given.target, folder, given.seconds)
    )
    process.start()
    process.join()
    findings = sorted((folder / "findings").iterdir())
    for finding in findings:
        print(f"Finding: {finding}")
    return 1 if findings or process.exitcode else 0


if __name__ == "__main__":
    sys.exit(main())
