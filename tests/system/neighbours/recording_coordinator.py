"""The real `blindsum` command, whose coordinator writes down every frame that it receives.

Each line of the file `frames` beside its folder has a sender and a message in hexadecimal. The
sender `plan` stands for the coordinator's own plans.
"""

import sys
from pathlib import Path

from blindsum.cli.main import main
from blindsum_common.secagg.protocols.aggregator import Aggregator
from blindsum_server.membership.sessions import Sessions

FRAMES = Path(sys.argv[3]).parent / "frames"
take, receive = Sessions._take, Aggregator.receive


def note(sender, message):
    with FRAMES.open("a") as file:
        file.write(f"{sender} {message.SerializeToString().hex()}\n")


def noting_frames(sessions, session, frame, size):
    note(session.site, frame)
    return take(sessions, session, frame, size)


def noting_plans(aggregator, site, contribution):
    if contribution.HasField("upload"):
        note("plan", aggregator.plan)
    return receive(aggregator, site, contribution)


Sessions._take, Aggregator.receive = noting_frames, noting_plans
main()
