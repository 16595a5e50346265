"""The coordinator's folder: its settings, its authority, its database and its jobs' models."""

import datetime
import functools
import ipaddress
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock
from pydantic import AfterValidator, Field

from blindsum_common.errors import InputError
from blindsum_common.settings.toml import Section, read_toml, validate
from blindsum_common.settings.toml_writing import to_toml
from blindsum_common.storage.files import private_folder, write_file
from blindsum_common.text import decode
from blindsum_common.transport.network import address, check_address, is_loopback
from blindsum_server.authority import Authority

_DNS_NAME = re.compile(r"(?!-)[a-zA-Z0-9_-]{1,63}(\.[a-zA-Z0-9_-]{1,63}){0,20}")

_TEMPLATE = """\
# The coordinator's settings. Restart it after a change.
version = 1

# The names or addresses that its certificate is valid for. Invites carry the first, and the port.
{hosts_and_port}
# Where it listens, which may differ behind a firewall or a load balancer.
{bind}
# Seconds after which a site that has not answered a step of a sum is dropped from that sum.
# phase_seconds = 30.0

# Seconds for which a sum waits for a site whose connection broke.
# reconnect_seconds = 10.0

# Jobs that recruit or train at once. Later ones queue.
# max_active_jobs = 8

# The largest model that a job may bring, in gigabytes as float32.
# max_model_gb = 4.0

# The life of a certificate. Members and the coordinator renew theirs halfway through it.
# certificate_days = 365.0

# Serve Prometheus metrics here, over plain HTTP and to anyone who can reach it.
# metrics = "127.0.0.1:9464"

# Who runs this coordinator, and where, for the reports that data-protection officers read.
# organisation = "Example Research Centre"
# country = "FR"

# By default the database is SQLite, in this folder. With PostgreSQL a standby can take over.
{database}"""


def _check_host(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if _DNS_NAME.fullmatch(host):
            return host.lower()
    raise ValueError("give a DNS name or an IP address, without a scheme or a port")


def _check_database(url: str) -> str:
    if not re.match(r"postgres(ql)?(\+psycopg)?://", url):
        raise ValueError("give a URL such as postgresql://user@host/name")
    return url


def _database_line(url: str | None) -> str:
    if url:
        return to_toml({"database": url})
    return '# database = "postgresql://user@host/name"\n'


class Settings(Section):
    """The contents of server.toml."""

    version: Literal[1] = 1
    hosts: list[Annotated[str, AfterValidator(_check_host)]] = Field(min_length=1)
    port: int = Field(ge=1, le=65535)
    bind: str
    phase_seconds: float = Field(30.0, gt=0, le=86400)
    reconnect_seconds: float = Field(10.0, ge=0, le=86400)
    max_active_jobs: int = Field(8, ge=1, le=32)
    max_model_gb: float = Field(4.0, gt=0)
    certificate_days: float = Field(365.0, ge=5e-5, le=3650)
    metrics: Annotated[str, AfterValidator(check_address)] | None = None
    organisation: str = Field("", max_length=200)
    country: str = Field("", max_length=60)
    database: Annotated[str, AfterValidator(_check_database)] | None = None

    @property
    def certificate_life(self) -> datetime.timedelta:
        """Each new certificate is valid for this long."""
        return datetime.timedelta(days=self.certificate_days)

    @property
    def address(self) -> str:
        """Invites tell members to connect to this address."""
        return address(self.hosts[0], self.port)


class ServerFolder:
    """The folder in which a coordinator keeps its state."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.settings_file = path / "server.toml"
        self.authority_file = path / "authority.pem"
        self.database = path / "coordinator.db"
        self.database_made = path / "database.made"  # An empty file, which shows up its loss.
        self.jobs = path / "jobs"
        self.uploads = path / "uploads"  # Weights that have arrived in part.
        self.downloads = path / "downloads"  # Running jobs' results, as they were last sent.

    def keeping_jobs(self) -> FileLock:
        """Return the lock that a backup holds, so that no job is deleted under it."""
        # The operator and the coordinator may be different users. The folder itself is private.
        return FileLock(self.path / "backup.lock", mode=0o666)

    def create(
        self, hosts: Sequence[str], port: int, bind: str | None = None, database: str | None = None
    ) -> None:
        """Write the settings and a new certificate authority, unless the folder has one."""
        if self.authority_file.exists():
            raise InputError(
                f"{self.path} already holds a federation's authority, which is never replaced. "
                f"Edit {self.settings_file} to change its address, or name a new folder."
            )
        given = {"hosts": list(hosts), "port": port, "bind": bind or "", "database": database}
        settings = validate(Settings, given, "server init")
        local = all(map(is_loopback, settings.hosts))
        bind = bind or address(settings.hosts[0] if local else "::", port)
        private_folder(self.path)
        write_file(
            self.settings_file,
            _TEMPLATE.format(
                hosts_and_port=to_toml({"hosts": settings.hosts, "port": port}),
                bind=to_toml({"bind": bind}),
                database=_database_line(database),
            ),
        )
        write_file(self.authority_file, Authority.create().to_pem())

    def use_database(self, url: str | None) -> None:
        """Point the settings at a PostgreSQL database, or at SQLite if `url` is None."""
        text = decode(self.settings_file.read_bytes(), self.settings_file)
        others = re.sub(r"(?m)^[ #]*database *=.*\n?", "", text).rstrip()
        write_file(self.settings_file, f"{others}\n{_database_line(url)}")

    @functools.cached_property
    def settings(self) -> Settings:
        """The settings are read and validated on first use."""
        self._require()
        return validate(Settings, read_toml(self.settings_file), self.settings_file)

    @functools.cached_property
    def authority(self) -> Authority:
        """The federation's certificate authority is read on first use."""
        self._require()
        try:
            return Authority.from_pem(self.authority_file.read_bytes())
        except ValueError:
            raise InputError(f"{self.authority_file} is damaged. Restore it.") from None

    def _require(self) -> None:
        if not self.authority_file.is_file():
            raise InputError(
                f"{self.path} is not a coordinator's folder. "
                "Make one with `blindsum server init DIR --host NAME --port N`."
            )
