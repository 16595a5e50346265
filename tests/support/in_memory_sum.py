"""Sites and a coordinator joined in memory, with real identities and no network."""

import datetime
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from blindsum_common.algorithms.training.queries import TRAINING
from blindsum_common.arrays import Array
from blindsum_common.errors import ProtocolError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.membership.identity import (
    AUTHORITY_SIGNATURE,
    Federation,
    Identity,
    endorsement_statement,
)
from blindsum_common.model.manifest import Manifest, TensorInfo
from blindsum_common.privacy.query import Parameters
from blindsum_common.secagg import fixed_point, layout
from blindsum_common.secagg.protocols.client import SecAggClient
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.secagg.protocols.relaying import RelayingClient
from blindsum_common.secagg.verifier import PlanVerifier
from blindsum_common.v1.site_pb2 import JobPackage
from blindsum_common.v1.sum_pb2 import Contribution, Input, Instruction, Plan

TABLE = {"target": "y", "classes": [0, 1], "columns": {"age": {"min": 0, "max": 100}}}
PYTHON = {"kind": "python", "entry": "task.py:MyTask"}
NO_PRIVACY = {"unit": "none"}

# Given a sender, the phase and an honest message: what arrives in its place.
Tamper = Callable[[str, str, Contribution], Sequence[Contribution]]


def make_job(**settings: Any) -> Job:
    return Job.model_validate({"name": "test", "dataset": "data", "task": TABLE} | settings)


def make_study(weights: int = 8, buffers: int = 0, job_id: str = "job", **settings: Any) -> Study:
    tensors = [TensorInfo(name="w", shape=(weights,), dtype="float32", role="weight")]
    if buffers:
        tensors.append(TensorInfo(name="b", shape=(buffers,), dtype="float32", role="buffer"))
    package = JobPackage(
        job=make_job(**settings).model_dump_json(),
        manifest=Manifest(tensors=tuple(tensors)).model_dump_json(),
    )
    return Study.parse(job_id, package)


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test authority")])
        start = datetime.datetime(2020, 1, 1)
        certificate = x509.CertificateBuilder(
            name, name, self._key.public_key(), 1, start, start + datetime.timedelta(days=1)
        ).sign(self._key, hashes.SHA256())
        self.federation = Federation(certificate.public_bytes(serialization.Encoding.PEM))

    def enrol(self, name: str, key: Ed25519PrivateKey | None = None) -> Identity:
        key = key or Ed25519PrivateKey.generate()
        statement = endorsement_statement(name, key.public_key().public_bytes_raw())
        return Identity(name, key, self._key.sign(statement, AUTHORITY_SIGNATURE))


class Consortium:
    """The sites of one job, named s0, s1 and so on, by their declared sizes."""

    def __init__(self, study: Study, sites: int | Sequence[int]) -> None:
        sizes = [100] * sites if isinstance(sites, int) else sites
        self.study = study
        self.authority = Authority()
        self.units = {f"s{index}": size for index, size in enumerate(sizes)}
        self.names = list(self.units)
        self.identities = {name: self.authority.enrol(name) for name in self.names}
        self.claimed: dict[str, list[int]] = {name: [] for name in self.names}
        self.sites = {name: self.restarted(name) for name in self.names}
        self.number = 0

    def restarted(self, name: str) -> PlanVerifier:
        claimed = self.claimed[name]
        identity, federation = self.identities[name], self.authority.federation
        return PlanVerifier(
            identity, federation, self.study, max(claimed, default=0), claimed.append
        )

    def plan(self, *names: str, noise_multiplier: float = 2.0, **choices: Any) -> Plan:
        """An honest plan for the next sum, of these queries or of training."""
        self.number += 1
        queries = [self.study.queries[name] for name in names or [TRAINING]]
        draft = Plan(
            **{"number": self.number, "round": 1} | choices,
            queries=[query.name for query in queries],
            noise_multipliers=[noise_multiplier] * len(queries),
            inputs=[Input(name=name, digest=bytes(32)) for name in layout.input_names(queries)],
            roster=[site.offer_keys(self.units[name]) for name, site in self.sites.items()],
        )
        if not draft.ranges and not queries[0].noised_by_gate(self.study.job.privacy):
            draft.ranges.extend(1.0 for it in queries for _ in it.segments(Parameters(draft.round)))
        return layout.complete(self.study, draft)

    def begin(self, plan: Plan | None = None, **options: Any) -> "Sum":
        return Sum(self, self.plan() if plan is None else plan, **options)


@dataclass
class Sum:
    """One sum under an honest coordinator. Sites send random integers unless given `vectors`."""

    consortium: Consortium
    plan: Plan
    vectors: dict[str, Array] = field(default_factory=dict)
    chunk: int = 5
    # The phase in which a site falls silent. In the upload phase it still sends its first chunk.
    leaves: Mapping[str, str] = field(default_factory=dict)
    tamper: Tamper = lambda site, phase, message: [message]

    def __post_init__(self) -> None:
        self.vectors = self.vectors or {
            name: _random_vector(self.plan, index, self.consortium.study.job.aggregation.protocol)
            for index, name in enumerate(self.consortium.names)
        }
        self.spools: list[io.BytesIO] = []
        self.received: list[tuple[str, Contribution]] = []
        self.clients: dict[str, SecAggClient] = {}
        protocol = protocol_of(self.consortium.study.job, all_or_nothing=self.plan.all_or_nothing)
        self.aggregator = protocol.aggregator(self.plan, self._spool)
        self.instructions = self.aggregator.start()

    def run(self, until: str = "done") -> "Sum":
        """Go on until a phase begins, and leave its instructions undelivered."""
        while self.aggregator.phase != until:
            self.deliver()
            for site in sorted(self.aggregator.waiting):
                self.aggregator.drop(site, "timed out")
            self.instructions = self.aggregator.advance()
        return self

    def deliver(self) -> None:
        """Give each site its instruction, and the coordinator the answers."""
        phase = self.aggregator.phase
        for site, instruction in self.instructions.items():
            try:
                messages = list(self._answer(site, instruction))
            except ProtocolError as error:
                self.aggregator.drop(site, str(error))
                continue
            if self.leaves.get(site) == phase:
                messages = messages[:-1][:1]
            for honest in messages:
                for message in self.tamper(site, phase, honest):
                    self.received.append((site, message))
                    self.aggregator.receive(site, message)

    def plain_sum(self, sites: Sequence[str]) -> list[int]:
        columns = zip(*(self.vectors[site].tolist() for site in sites), strict=True)
        return [sum(column) % 2**self.plan.bits for column in columns]

    def _answer(self, site: str, instruction: Instruction) -> Iterator[Contribution]:
        if instruction.HasField("plan"):
            self.clients[site] = self.consortium.sites[site].join(instruction.plan)
            reply = self.clients[site].start()
        else:
            reply = self.clients[site].receive(instruction)
        if reply is not None:
            yield reply
        client, vector = self.clients[site], self.vectors[site]
        if client.may_upload:
            size = client.stride if isinstance(client, RelayingClient) else self.chunk
            for start in range(0, len(vector), size):
                yield client.upload(vector[start : start + size].copy())
        for relayed in self.aggregator.relay(site):
            yield (answer := client.receive(relayed))
            if answer.HasField("complaint"):
                return

    def _spool(self) -> io.BytesIO:
        self.spools.append(io.BytesIO())
        return self.spools[-1]


def _random_vector(plan: Plan, seed: int, protocol: str) -> Array:
    """Prime fields hold only totals that do not wrap, which is all that a plan allows."""
    random = np.random.default_rng(seed)
    if protocol in ("masking", "none"):
        return np.frombuffer(
            random.bytes(fixed_point.length(plan) * plan.bits // 8), fixed_point.dtype(plan)
        )
    return unwrapping_vector(plan, seed)


def unwrapping_vector(plan: Plan, seed: int) -> Array:
    most = 2 ** (plan.bits - 2) // len(plan.roster)
    values = np.random.default_rng(seed).integers(-most, most, fixed_point.length(plan))
    values[:2] = most, -most
    return values.astype(fixed_point.dtype(plan))


def tell(run, site, **step):
    """Give one site an instruction of the test's own, and return its answer."""
    return run.clients[site].receive(Instruction(number=run.plan.number, **step))
