"""The folders of a throwaway federation, whose sites allow whatever one job needs."""

import contextlib
import json
import socket
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from blindsum.jobs.submission import Submission
from blindsum.models.trained import SIMULATOR, Remote
from blindsum.simulation.split import Split
from blindsum.tables import TableSource, table_file
from blindsum_client.connection.joining import enrolment_request, save_enrolment
from blindsum_client.daemon.admission import Terms
from blindsum_client.datasets.registration import Registration, columns_read
from blindsum_client.folder import MemberFolder
from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.pins import Pins, save_pins
from blindsum_client.policy.rules import DEFAULT_POLICY, Policy
from blindsum_client.privacy.ledger import Dataset, Ledger
from blindsum_common.errors import InputError
from blindsum_common.hashing import digest
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.membership.identity import Role, fingerprint, private_pem
from blindsum_common.results.summary import Summary
from blindsum_common.secagg.protocols.registry import protocol_of
from blindsum_common.settings.aggregation import MAX_MEMBERS, MAX_SITES
from blindsum_common.settings.toml_writing import to_toml
from blindsum_common.storage.files import private_folder, write_file
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.rows import require_dates
from blindsum_common.tabular.settling.settle import settle_for
from blindsum_common.text import count_of, require_name
from blindsum_server.authority import serial
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store

ANALYST = SIMULATOR
Show: TypeAlias = Callable[[list[str], Summary], None]


class SimulatedFederation:
    """A coordinator's and its sites' folders, enrolled and ready for one job."""

    def __init__(
        self,
        root: Path,
        job: Job,
        source: Path,
        data: Mapping[str, Path],
        options: FormOptions = NO_OPTIONS,
        *,
        on_demand: bool = False,
        remote: Remote | None = None,
    ) -> None:
        """`source` is the job file's folder, and `data` each site's dataset by name.

        With `on_demand`, `sites` stays empty, and each folder is made by `site`.
        """
        _check(job, data)
        if not on_demand:
            if len(job.sites or data) > MAX_MEMBERS:
                raise InputError(
                    f"Over {MAX_MEMBERS:,} sites cannot all take part at once. Set "
                    "training.participation below 1, with the inline or ray engine."
                )
            job = job.model_copy(update={"sites": job.sites or sorted(data)})
        self.data, self.on_demand = data, on_demand
        self._options = options
        self.root = root
        self.submission = Submission.build(job, source, remote)
        self._terms = Terms.of(job)
        self._code_hash = Study.parse("job", self.submission.package).code_hash
        self._person = job.privacy.person if job.privacy.unit == "person" else None

        # Like a fleet of devices, so many sites do not each keep a list of all the others.
        self._is_fleet = on_demand or len(job.sites or []) > MAX_SITES

        self.server = ServerFolder(root / "coordinator")
        self.server.create(["127.0.0.1"], free_port())
        engine = open_store(self.server)
        registry = Registry(self.server, engine)
        self.analyst = enrol(registry, root / "analyst", ANALYST, "analyst")
        Ledger(self.analyst.ledger).close()  # Copying one is much faster than migrating each.
        self._empty_ledger = self.analyst.ledger.read_bytes()
        self.sites = {}
        for index, name in enumerate(job.sites or []):
            self.sites[name] = enrol(registry, root / f"site-{index}", name, "site")
            self._set_up(self.sites[name], name)
        keys = {site.name: fingerprint(site.identity) for site in registry.sites()}
        engine.dispose()
        for folder in () if self._is_fleet else self.sites.values():
            save_pins(folder.pins, Pins(peers=keys, exclusive=False))

    def site(self, name: str) -> MemberFolder:
        """Make a site's folder. It has no certificate, so it can only be connected in memory."""
        folder = MemberFolder(self.root / "sites" / name.encode().hex())
        if not folder.path.exists():
            key, authority = Ed25519PrivateKey.generate(), self.server.authority
            endorsement = authority.endorse(name, key.public_key().public_bytes_raw()).hex()
            own = {"name": name, "role": "site", "endorsement": endorsement, "certificate": ""}
            private_folder(folder.path)
            folder.identity_key.write_bytes(private_pem(key))
            folder.membership_file.write_text(
                json.dumps(self.analyst.membership.model_dump() | own)
            )
            folder.policy.write_text(DEFAULT_POLICY)
            self._set_up(folder, name)
        return folder

    def consents(self) -> list[str]:
        """What real sites would have to allow beyond their default policy."""
        unit = "record" if self._person is None else "person"
        job = self.submission.job
        holder = job.vertical.label_holder if job.vertical else ""
        refusals = Policy().refusals(job, unit, self._terms.epsilon, holder)
        needs = [f"  {refusal.rule} in policy.toml (by default, {refusal})" for refusal in refusals]
        if self._code_hash:
            needs.append("  the code, with `blindsum client approve`")
        if job.vertical:
            needs.append("  the job, with `blindsum client approve`")
        return ["Real sites would have to consent to:", *needs] if needs else []

    def approve(self, study: Study) -> None:
        """A vertical job is approved by its own hash, which is known once it has an id."""
        for folder in self.sites.values() if study.job.vertical else ():
            Approvals(folder.approvals).approve(study.digest.hex())

    def _set_up(self, site: MemberFolder, name: str) -> None:
        """Register a site's dataset, and give it the policy and approvals that the job needs."""
        job, epsilon, path = self.submission.job, max(self._terms.epsilon, 1.0), self.data[name]
        registration = Registration()
        if isinstance(self.data, Split):
            registration = Registration(form=self.data.form)
        elif read := columns_read(job, name):  # Every column is offered.
            named = [*read[0], *read[1], *filter(None, [self._person])]
            registration = Registration(form=settle_for(path, named, self._options).form)
        if registration.form and (schema := job.schema_at(name)):
            require_dates(path, Program.of(schema), registration.form)
        write_file(site.ledger, self._empty_ledger)
        ledger, budget = Ledger(site.ledger), (epsilon, job.privacy.delta)
        ledger.add(
            Dataset(job.dataset, str(path.absolute()), self._person, None, *budget, registration)
        )
        ledger.close()
        site.fixed_split.write_bytes(digest("simulated split", name))
        if self._code_hash:
            Approvals(site.approvals).approve(self._code_hash)
        policy: dict[str, float] = {"trust_coordinator": True} if self._is_fleet else {}
        if self._code_hash:  # Whoever simulates holds the data, and should hear of any failure.
            policy["allow_exact_failures"] = True
        if self.consents():
            policy |= {"min_sites": 1, "min_colluders": 0, "max_job_epsilon": epsilon}
            policy |= {key: True for key in Policy.model_fields if key.startswith("allow_")}
        if policy:
            write_file(site.policy, to_toml(policy))


def site_files(sites: Mapping[str, TableSource], stack: contextlib.ExitStack) -> dict[str, Path]:
    """Return each site's path. A table gets a file, which lasts as long as `stack`.

    A name can be a number, as the keys of a table's groups often are.
    """
    if len({*map(str, sites)}) < len(sites):
        raise InputError("Two sites have the same name. Give each a name of its own.")
    return {
        str(name): stack.enter_context(table_file(data, f"the table of site {name}"))
        for name, data in sites.items()
    }


def enrol(registry: Registry, path: Path, name: str, role: Role) -> MemberFolder:
    """Do what `server invite` and `client join` do, with no network between them."""
    folder, invite = MemberFolder(path), registry.invite(name, role)
    certificate = x509.load_pem_x509_certificate(invite.certificate.encode())
    response = registry.enrol(serial(certificate), enrolment_request(folder))
    save_enrolment(folder, invite, response)
    return folder


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _check(job: Job, data: Mapping[str, Path]) -> None:
    for name, path in [] if isinstance(data, Split) else data.items():
        require_name(name, "a site")
        if not path.exists():
            raise InputError(f"The data of site {name}, {path}, do not exist. Check the path.")
    if absent := [name for name in job.sites or [] if name not in data]:
        raise InputError(
            f"The job names {', '.join(absent)} in `sites`. Give each a --site NAME=PATH, or "
            "remove that key."
        )
    if not data:
        raise InputError("The job has no sites. Name each, or a folder with an entry for each.")
    if advice := job.advice_for(len(data)):
        raise InputError(f"The job needs {job.min_sites} sites, and has 2. Give more{advice}.")
    if len(data) < job.min_sites:
        colluders = f" --set privacy.colluders={len(data) - 1}"
        raise InputError(
            f"The job needs {job.min_sites} sites, and has {count_of(len(data), 'site')}. Give "
            f"more, or rehearse with --set aggregation.min_sites={len(data)}"
            f"{colluders * (job.privacy.colluders >= len(data))}."
        )
    if problem := job.too_few_for_groups(len(job.sites or data)):
        raise InputError(f"The rule {problem}.")
    protocol_of(job)
    if job.privacy.unit == "person" and job.privacy.person is None:
        raise InputError(
            'privacy.unit = "person" needs the column that names the person. Give --person COL, '
            "or privacy.person in the job file."
        )
