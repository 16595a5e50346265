"""The sites that are connected. A session outlives a broken stream by a short grace."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from blindsum_common.errors import BlindsumError, ProtocolError
from blindsum_common.membership.trust import Confirmed
from blindsum_common.runtime.log import Log
from blindsum_common.settings.aggregation import MAX_MEMBERS
from blindsum_common.transport.link import Link, unpack
from blindsum_common.transport.network import PROTOCOL_VERSION
from blindsum_common.v1.site_pb2 import Catalogue, ConnectRequest, ConnectResponse, Hello, Welcome
from blindsum_server.membership.ledger_copies import LedgerCopies

_MAX_CATALOGUE_BYTES = 8 * 1024
_MAX_CONFIRMED_BYTES = 256 * MAX_MEMBERS


class VersionError(BlindsumError):
    """The two ends speak different protocols."""


class DuplicateSiteError(BlindsumError):
    """Two daemons run on copies of one site's folder."""


@dataclass(eq=False)
class Session:
    """The coordinator's state for one connected site, which can outlast several streams."""

    site: str
    id: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    link: Link[ConnectResponse] = field(default_factory=lambda: Link(ConnectResponse))
    catalogue: Catalogue = field(default_factory=Catalogue)
    confirmed: Confirmed = field(default_factory=Confirmed)
    grace: asyncio.TimerHandle | None = None  # Running while no stream carries the session.
    displaced: bytes = b""  # The session of another daemon, whose place this one took.
    has_twin: bool = False  # Whether that daemon has turned out to be still running.


class SessionListener(Protocol):
    """Receives each session's opening and closing, and the frames that are about jobs."""

    def opened(self, session: Session, open_jobs: Iterable[str]) -> None: ...
    def received(self, session: Session, frame: ConnectRequest, size: int) -> None: ...
    def closed(self, session: Session) -> None: ...


class Sessions:
    """The sessions of all connected sites, at most one for each site."""

    def __init__(
        self, listener: SessionListener, ledger_copies: LedgerCopies, grace_seconds: float, log: Log
    ) -> None:
        self._ledger_copies = ledger_copies
        self.by_site: dict[str, Session] = {}
        self.catalogues: dict[str, Catalogue] = {}  # The last that each site showed.
        self.confirmed: dict[str, Confirmed] = {}  # The peers that each site last confirmed.
        self._listener = listener
        self._grace_seconds = grace_seconds
        self._log = log

    def is_online(self, site: str) -> bool:
        return site in self.by_site and self.by_site[site].grace is None

    async def converse(
        self, site: str, incoming: AsyncIterator[ConnectRequest]
    ) -> AsyncGenerator[ConnectResponse, None]:
        """Serve one stream from a site whose certificate has been checked."""
        first = await anext(incoming, None)
        if first is None or not first.HasField("hello"):
            raise ProtocolError("the first message must be a hello")
        copy = self._ledger_copies.get(site)
        session = self._attach(site, first.hello, first.received)
        link = session.link
        stream = link.new_stream()
        reading = asyncio.create_task(self._read(session, stream, incoming))
        try:
            welcome = Welcome(protocol_version=PROTOCOL_VERSION, session=session.id, ledger=copy)
            yield ConnectResponse(received=link.received, welcome=welcome)
            async for frame in link.frames(stream):
                yield frame
        finally:
            reading.cancel()
            self._detach(session, stream)

    def close(self, session: Session, why: str) -> None:
        """End a session and log `why`, unless it has already ended or been replaced."""
        if self.by_site.get(session.site) is not session:
            return
        del self.by_site[session.site]
        if session.grace:
            session.grace.cancel()
        session.link.close()
        self._log.info(f"site {session.site} is offline: {why}", site=session.site)
        self._listener.closed(session)
        self._ledger_copies.flush()

    def _attach(self, site: str, hello: Hello, received: int) -> Session:
        """Resume the session that a site's hello names, or else open a new one."""
        if hello.protocol_version != PROTOCOL_VERSION:
            older = "site" if hello.protocol_version < PROTOCOL_VERSION else "coordinator"
            raise VersionError(
                f"The site speaks protocol {hello.protocol_version}, and the coordinator "
                f"{PROTOCOL_VERSION}. Upgrade Blindsum at the {older}."
            )
        session = self.by_site.get(site)
        if session and session.id == hello.session and not session.link.closed:
            session.link.acknowledge(received)
            if session.grace:
                session.grace.cancel()
                session.grace = None
            return session
        if session and session.displaced and session.displaced == hello.session:
            raise self._duplicate(session)
        displaced = session.id if session and session.id != hello.session else b""
        if session:
            self.close(session, "it reconnected with a new session, as after a restart")
        session = self.by_site[site] = Session(site, displaced=displaced)
        self._log.info(f"site {site} is online", site=site)
        self._listener.opened(session, hello.open_jobs[:1000])
        return session

    def _duplicate(self, session: Session) -> DuplicateSiteError:
        """Keep out a daemon that another has replaced, or the two would take turns for ever."""
        text = (
            f"Two daemons are running as {session.site}, on copies of one folder, and only the "
            "later is served. Stop one, and delete its folder."
        )
        if not session.has_twin:
            self._log.warning(text, site=session.site, warning="duplicate")
        session.has_twin = True
        return DuplicateSiteError(text)

    def _detach(self, session: Session, stream: int) -> None:
        """Note that a stream has ended, and start the grace period for the site to reconnect."""
        if session.link.closed:
            self.close(session, "it stopped acknowledging messages, and too many piled up")
        elif session.link.is_current(stream):
            session.link.new_stream()
            session.grace = asyncio.get_running_loop().call_later(
                self._grace_seconds, self.close, session, "its connection was lost"
            )

    async def _read(
        self, session: Session, stream: int, incoming: AsyncIterator[ConnectRequest]
    ) -> None:
        try:
            async for frame in unpack(incoming):
                if not session.link.is_current(stream):
                    return
                if size := session.link.accept(frame):
                    self._take(session, frame, size)
        except ProtocolError as error:
            self.close(session, f"it broke the protocol: {error}")
        except Exception:
            # Whatever a site sent, it costs that site its session and nothing more.
            self._log.exception(f"could not handle a message from {session.site}")
            self.close(session, "its message could not be handled")
        self._detach(session, stream)

    def _take(self, session: Session, frame: ConnectRequest, size: int) -> None:
        body = frame.WhichOneof("body")
        if body == "goodbye":
            self.close(session, "its daemon was stopped")
        elif body == "catalogue":
            given = frame.catalogue
            shown = Catalogue(organisation=given.organisation[:200], country=given.country[:60])
            session.catalogue = self.catalogues[session.site] = shown
            for dataset in frame.catalogue.datasets:
                if shown.ByteSize() + dataset.ByteSize() > _MAX_CATALOGUE_BYTES:
                    break
                shown.datasets.append(dataset)
        elif body == "ledger":
            self._ledger_copies.take(session.site, frame.ledger)
        elif body == "confirmed":
            if len(frame.confirmed.fingerprints) > MAX_MEMBERS or size > _MAX_CONFIRMED_BYTES:
                raise ProtocolError("it confirms more sites than a federation can have")
            session.confirmed = self.confirmed[session.site] = Confirmed.parse(frame.confirmed)
        else:
            self._listener.received(session, frame, size)
