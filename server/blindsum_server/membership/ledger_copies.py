"""Keeping each site's signed head and sealed list of spending, which only that site can read."""

import contextlib

import sqlalchemy as sa

from blindsum_common.errors import ProtocolError, StorageError
from blindsum_common.transport.network import MAX_LEDGER_COPY_BYTES
from blindsum_common.v1.site_pb2 import LedgerCopy

_MOST_UNSAVED = 1000


class LedgerCopies:
    """The coordinator's copy of each site's ledger, by which the site detects a rollback.

    An update comes with every release, so updates are buffered, and saved together by `flush`.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._table = sa.Table("ledger_copies", sa.MetaData(), autoload_with=engine)
        self._unsaved: dict[str, LedgerCopy] = {}

    def take(self, site: str, news: LedgerCopy) -> None:
        """Buffer a site's update. A field that it leaves empty keeps its earlier value."""
        if news.ByteSize() > MAX_LEDGER_COPY_BYTES:
            raise ProtocolError("the copy of its ledger is too large")
        news.DiscardUnknownFields()  # Merging would pile them up.
        self._unsaved.setdefault(site, LedgerCopy()).MergeFrom(news)
        if len(self._unsaved) > _MOST_UNSAVED:
            self.flush()

    def get(self, site: str) -> LedgerCopy:
        with self._engine.begin() as db:
            return self._current(db, site)

    def flush(self) -> None:
        """Save the buffered updates. If the database refuses, they stay for the next try."""
        if not self._unsaved:
            return
        with contextlib.suppress(StorageError):
            with self._engine.begin() as db:
                for site in self._unsaved:
                    row = {"site": site, "copy": self._current(db, site).SerializeToString()}
                    db.execute(self._table.delete().where(self._table.c.site == site))
                    db.execute(self._table.insert(), row)
            self._unsaved.clear()

    def _current(self, db: sa.Connection, site: str) -> LedgerCopy:
        saved = db.scalar(sa.select(self._table.c["copy"]).where(self._table.c.site == site))
        current = LedgerCopy.FromString(saved or b"")
        current.MergeFrom(self._unsaved.get(site, LedgerCopy()))
        return current
