"""The real `blindsum` command, whose coordinator can be held at a step and notes each upload.

While the file `hold` beside its folder names a step, it writes `held` there and stands still.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

from blindsum.cli.main import main
from blindsum_common.secagg import layout
from blindsum_common.secagg.protocols.aggregator import Aggregator
from blindsum_common.secagg.protocols.masking import MaskingAggregator
from blindsum_server.aggregation.secagg_round import SecAggRound
from blindsum_server.storage.job_folder import JobFolder
from blindsum_server.storage.store import JobStore

ROOT = Path(sys.argv[3]).parent


def reach(step):
    with contextlib.suppress(FileNotFoundError):
        if (order := (ROOT / "hold").read_text()).startswith(f"{step}:"):
            (ROOT / "held").touch()
            while (ROOT / "hold").read_text() == order:
                time.sleep(0.01)


def before(owner, method, action):
    original = getattr(owner, method)

    def wrapped(*arguments, **named):
        action(*arguments)
        return original(*arguments, **named)

    setattr(owner, method, wrapped)


def note_upload(aggregator, site, contribution):
    plan = aggregator.plan
    if contribution.HasField("upload") and contribution.number == plan.number:
        if contribution.upload.offset:
            reach("mid-upload")
        else:
            with (ROOT / "uploads").open("a") as file:
                noise = dict(zip(plan.queries, plan.noise_multipliers, strict=False))
                file.write(json.dumps([site, plan.number, noise]) + "\n")
            # Under DP the ring is so narrow that an upload is one chunk.
            if noise and len(aggregator.waiting) < len(aggregator.present):
                reach("mid-upload")


def suits_all_or_nothing(*given, suits=layout.suits_all_or_nothing):
    """Choose the threshold form while the step to be held at is one that only that form has."""
    with contextlib.suppress(FileNotFoundError):
        if (ROOT / "hold").read_text().startswith(("shares", "all dealt", "agreement", "opening")):
            return False
    return suits(*given)


layout.suits_all_or_nothing = suits_all_or_nothing
before(SecAggRound, "_gather_keys", lambda _: reach("keys"))
before(SecAggRound, "_close_phase", lambda _, aggregator: reach(aggregator.phase))
before(MaskingAggregator, "_shares_for", lambda it, _: len(it.present) == 4 and reach("all dealt"))
before(Aggregator, "receive", note_upload)
before(JobFolder, "save", lambda _, index, rounds, *__: rounds and reach("checkpoint"))
before(JobStore, "save", lambda _, summary, *rounds: rounds and reach("record"))
before(JobFolder, "prune", lambda *_: reach("prune"))
main()
