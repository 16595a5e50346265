"""Fuzz targets for what the other party sends.

A sum's keys are fresh, so no stored message would pass its signatures. These inputs are therefore
edits: a few bytes choose the job and the moment, and the rest is merged into the honest message.
"""

import asyncio
import contextlib
import functools
import json
import tomllib
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from blindsum_common.algorithms.training.queries import HISTOGRAMS, STATISTICS
from blindsum_common.errors import ProtocolError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.privacy.query import Parameters
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.keys import KeyChecker
from blindsum_common.transport.link import Link, unpack
from blindsum_common.v1.site_pb2 import ConnectRequest, ConnectResponse, JobPackage
from blindsum_common.v1.sum_pb2 import Contribution, Instruction, Plan, SiteKeys
from fuzz.files import PYTHON_JOB
from support.in_memory_sum import NO_PRIVACY, Consortium, make_study
from support.studies import TABLE_JOB

M = TypeVar("M", bound=Message)

_SETTINGS = [
    {},
    {"privacy": NO_PRIVACY, "buffers": 2},
    {"privacy": {"unit": "site", "clip_quantile": 0.5}, "training": {"algorithm": "fedavg"}},
    {"training": {"algorithm": "fedavg"}},
    {"privacy": NO_PRIVACY, "aggregation": {"protocol": "none"}},
]
_PHASES = ["shares", "upload", "agreement", "opening"]
_MANIFEST = {
    "tensors": [
        {"name": "w", "shape": [2, 4], "dtype": "float32", "role": "weight", "tied": ["v"]},
        {"name": "f", "shape": [], "dtype": "int64", "role": "frozen"},
    ]
}


def _merged(message: M, data: bytes) -> M:
    try:
        message.MergeFromString(data)
    except DecodeError:
        raise ProtocolError("gRPC would not have delivered this") from None
    return message


def _edited(honest: M, cut: int, data: bytes) -> M:
    """Merging only adds and overwrites, so `cut` first takes something away."""
    message = type(honest)()
    message.CopyFrom(honest)
    places = []
    for field, value in message.ListFields():
        places.append((message, field.name))
        if isinstance(value, Message):
            places += [(value, inner.name) for inner, _ in value.ListFields()]
    if 0 < cut % 32 <= len(places):
        owner, name = places[cut % 32 - 1]
        value = getattr(owner, name)
        if cut < 128 or isinstance(value, Message | int | float | str | bytes):
            owner.ClearField(name)
        else:
            del value[min(value) if hasattr(value, "keys") else -1]
    return _merged(message, data)


def _choices(data: bytes, count: int) -> tuple[bytes, bytes]:
    return data[:count].ljust(count, b"\0"), data[count:]


@functools.cache
def _consortium(index: int, units: int = 100) -> Consortium:
    return Consortium(make_study(**_SETTINGS[index]), [units] * 4)


def package(data: bytes) -> None:
    """A JobPackage; or, after `{`, the job's JSON, the manifest's and the code, between NULs."""
    if data.startswith(b"{"):
        job, manifest, code = [*data.split(b"\0", 2), b"", b""][:3]
        offer = JobPackage(
            job=job.decode(errors="replace"),
            manifest=manifest.decode(errors="replace"),
            files={"task.py": code} if code else {},
        )
    else:
        offer = _merged(JobPackage(), data)
    study = Study.parse("job", offer)
    # Both ends lay out every query's sum from what they have accepted.
    roster = [SiteKeys(site=f"s{index}", units=100) for index in range(4)]
    for name, query in study.queries.items():
        draft = Plan(queries=[name], roster=roster, noise_multipliers=[2], clip=1)
        if not query.noised_by_gate(study.job.privacy):
            draft.ranges.extend(1.0 for _ in query.segments(Parameters()))
        layout.weights(study.job, layout.complete(study, draft))


def package_seeds() -> list[bytes]:
    seeds, manifest = [], json.dumps(_MANIFEST)
    for text, code in ((TABLE_JOB, b""), (PYTHON_JOB, b"# coding: utf-8\nimport torch\n")):
        job = Job.model_validate(tomllib.loads(text)).model_dump_json()
        files = {"task.py": code} if code else {}
        seeds.append(b"\0".join([job.encode(), manifest.encode(), code]))
        seeds.append(JobPackage(job=job, manifest=manifest, files=files).SerializeToString())
    return seeds


def plan(data: bytes) -> None:
    """A plan at a site. A cunning coordinator derives the rest from its own edited choices."""
    (job, which, units, cunning, cut), edit = _choices(data, 5)
    consortium = _consortium(job % len(_SETTINGS), [100, 0, 1, layout.MAX_UNITS][units % 4])
    study = consortium.study
    sums = [*([name] for name in study.queries), [STATISTICS, HISTOGRAMS]]
    sent = _edited(consortium.plan(*sums[which % len(sums)], clip=1.0), cut, edit)
    if cunning % 2:
        # If this fails, the site meets the same choices, and must refuse them by itself.
        with contextlib.suppress(Exception):
            sent = layout.complete(study, sent)
    client = consortium.sites["s0"].join(sent.SerializeToString())
    layout.weights(study.job, client.plan)
    client.start()


def plan_seeds() -> list[bytes]:
    edit = Plan(round=2, clip=0.25).SerializeToString()
    whole = Plan(all_or_nothing=True).SerializeToString()
    # Merging would lengthen these lists, so their seeds first cut the honest one.
    noise = Plan(noise_multipliers=[3.5]).SerializeToString()
    ranges = Plan(ranges=[2.0, 8.0]).SerializeToString()
    return [
        *(bytes([job, which, 0, 1, 0]) + edit for job in range(5) for which in range(7)),
        bytes([0, 3, 0, 1, 0]) + whole,
        bytes([0, 3, 0, 1, 6]) + noise,
        bytes([1, 3, 0, 1, 6]) + ranges,
    ]


def instruction(data: bytes) -> None:
    """An instruction at a site, in any phase of a sum from which a peer may have dropped."""
    (moment, cut), edit = _choices(data, 2)
    leaves = {"s3": "upload"} if moment % 4 < 3 else {}
    begun = _consortium(0).begin(leaves=leaves).run(until=[*_PHASES[1:], "opening"][moment % 4])
    begun.clients["s0"].receive(_edited(begun.instructions["s0"], cut, edit))


def instruction_seeds() -> list[bytes]:
    others = [
        Instruction(shares={"sealed": {"s1": bytes(114)}}),
        Instruction(survivors={}),
        Instruction(agreements={}),
        Instruction(survivors={}),
    ]
    return [bytes([phase, 0]) + edit.SerializeToString() for phase, edit in enumerate(others)]


def contribution(data: bytes) -> None:
    """One site's keys, or its messages of one phase, at a coordinator that then ends the sum."""
    (job, moment, leaving, copies, cut), edit = _choices(data, 5)
    consortium = _consortium(job % len(_SETTINGS))
    all_or_nothing = leaving % 4 == 2 and consortium.study.job.privacy.enabled
    honest = consortium.plan(clip=1.0, all_or_nothing=all_or_nothing)
    chosen = [*_PHASES, "keys"][moment % 5]
    if chosen == "keys":
        keys = _edited(honest.roster[0], cut, edit)
        KeyChecker(consortium.authority.federation, consortium.study.digest).check(keys)
        return

    def tamper(site: str, phase: str, message: Contribution) -> list[Contribution]:
        if (site, phase) != ("s0", chosen):
            return [message]
        edited = _edited(message, cut, edit)
        return [[edited], [edited, message], [message, edited], [edited, edited]][copies % 4]

    leaves = {"s3": "upload"} if leaving % 2 else {}
    ended = consortium.begin(honest, tamper=tamper, leaves=leaves).run().aggregator
    assert len(ended.survivors) >= honest.threshold
    assert len(ended.total) == fixed_point.length(honest)


def contribution_seeds() -> list[bytes]:
    edits = [
        (0, Contribution(shares={})),
        (1, Contribution(upload={"offset": 4, "data": bytes(8)})),
        (1, Contribution(complaint={"sites": ["s1"]})),
        (2, Contribution(agreement=bytes(64))),
        (3, Contribution(opening={"shares": [bytes(33)]})),
        (4, SiteKeys(site="s0")),
    ]
    return [
        *(bytes([0, moment, 0, 0, 0]) + edit.SerializeToString() for moment, edit in edits),
        *(bytes([job, 2, 1, 0, 0]) for job in range(5)),
        bytes([0, 1, 2, 0, 0]),
    ]


def frames(data: bytes) -> None:
    """Steps at one end of a link: an action, a length, and that many bytes of the peer's frame."""
    asyncio.run(_converse(data))


async def _converse(data: bytes) -> None:
    link, posted, acknowledged = Link(ConnectResponse), 0, 0
    while data:
        (action, length), data = _choices(data, 2)
        frame, data = _merged(ConnectRequest(), data[:length]), data[length:]
        if action % 3 == 0:
            link.post(ConnectResponse(job_id=str(posted), end={}))
            posted += 1
            continue
        if action % 3 == 1:
            link.accept(frame)
        else:
            link.acknowledge(frame.received)
        acknowledged = max(acknowledged, frame.received)
        assert acknowledged <= posted
        if action % 3 == 2:
            # A new stream carries exactly what the peer has not acknowledged, in order.
            async with contextlib.aclosing(unpack(link.frames(link.new_stream()))) as stream:
                for number in range(acknowledged, posted):
                    assert (await anext(stream)).job_id == str(number)


def frames_seeds() -> list[bytes]:
    steps = [
        (0, ConnectRequest()),
        (0, ConnectRequest()),
        (1, ConnectRequest(received=1, job_id="job", contribution={"upload": {"data": b"1234"}})),
        (2, ConnectRequest(received=1, hello={"protocol_version": 1, "open_jobs": ["job"]})),
        (1, ConnectRequest(received=2)),
    ]
    return [b"".join(bytes([do, f.ByteSize()]) + f.SerializeToString() for do, f in steps)]
