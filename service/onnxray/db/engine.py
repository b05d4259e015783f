"""Connections and transactions."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import IntEnum

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from onnxray.settings import Settings, SettingsError

# What a database that is down, frozen, restarting, full or overloaded raises. The same work may succeed later.
OUTAGES = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.InternalError, sa.exc.TimeoutError)

_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "30", "tcp_user_timeout": "30000"}
_POSTGRESQL_DISK_FULL = "53100"
_OLDEST_SQLITE = (3, 35)  # The first with RETURNING.
_KEPT_CONNECTIONS, _MOST_CONNECTIONS = 5, 15
_POOL_SECONDS = 30


class Lock(IntEnum):
    """Keys of advisory locks. The upper bytes spell "onnx", to stay clear of other programs' keys."""

    MIGRATION = 0x6F6E6E78_0001
    FILES = 0x6F6E6E78_0002
    TARGETS = 0x6F6E6E78_0003
    WEBHOOK_EDITS = 0x6F6E6E78_0004


class Database:
    """Connects on first use, so one that has not been used may cross a fork."""

    def __init__(self, settings: Settings) -> None:
        url = _url(settings)
        embedded = url.get_backend_name() == "sqlite"
        if embedded:
            _check_sqlite_version()
        # Callers queue here and not in the pool, which wakes none of them when an attempt to connect fails.
        self._places = threading.Semaphore(_MOST_CONNECTIONS)
        self.engine = sa.create_engine(
            url,
            pool_size=_KEPT_CONNECTIONS,
            max_overflow=_MOST_CONNECTIONS - _KEPT_CONNECTIONS,
            pool_pre_ping=True,
            hide_parameters=True,  # They would put confidential names and whole reports into the log.
            # A prepared search would soon get one plan for rare and common terms alike.
            connect_args={} if embedded else {"prepare_threshold": None},
        )
        if embedded:
            sa.event.listen(self.engine, "connect", _prepare_sqlite)
            sa.event.listen(self.engine, "begin", _begin_sqlite)
            self._reader = self.engine.execution_options(reading=True)
        else:
            from onnxray.db.watchdog import Watchdog  # psycopg is slow to import.

            sa.event.listen(self.engine, "do_connect", Watchdog().connect)
            sa.event.listen(self.engine, "begin", _begin_postgresql)
            self._reader = self.engine.execution_options(isolation_level="REPEATABLE READ")

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Every statement sees the same snapshot."""
        with self._place(), self._reader.begin() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with self._place(), self.engine.begin() as connection:
            yield connection

    @contextmanager
    def _place(self) -> Iterator[None]:
        if not self._places.acquire(timeout=_POOL_SECONDS):
            raise sa.exc.TimeoutError(f"all {_MOST_CONNECTIONS} connections were busy for {_POOL_SECONDS} s")
        try:
            yield
        finally:
            self._places.release()


def now(connection: sa.Connection) -> datetime:
    """The database's clock, so that leases do not depend on the machines agreeing."""
    if _is_sqlite(connection):
        return datetime.now(UTC)
    time: datetime = connection.execute(sa.select(sa.func.clock_timestamp())).scalar_one()
    return time


def lock(connection: sa.Connection, key: Lock, *, shared: bool = False) -> None:
    """Held until the transaction ends. SQLite has one writer at a time and needs none."""
    if not _is_sqlite(connection):
        take = sa.func.pg_advisory_xact_lock_shared if shared else sa.func.pg_advisory_xact_lock
        connection.execute(sa.select(take(sa.literal(key.value, sa.BigInteger))))


def upsert(connection: sa.Connection, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that has `on_conflict_do_update`."""
    return sqlite.insert(table) if _is_sqlite(connection) else postgresql.insert(table)


def describe_outage(error: Exception) -> str:
    return " ".join(str(getattr(error, "orig", error)).split())


def is_disk_full(error: Exception) -> bool:
    """Whether one of OUTAGES says that the database has no room."""
    cause = getattr(error, "orig", None)
    if isinstance(cause, sqlite3.Error):
        return cause.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
    return getattr(cause, "sqlstate", None) == _POSTGRESQL_DISK_FULL


def _is_sqlite(connection: sa.Connection) -> bool:
    return connection.dialect.name == "sqlite"


def _url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.data_dir.absolute() / "onnxray.sqlite"))
    url = sa.make_url(settings.database_url)
    if url.get_backend_name() == "sqlite":
        return url
    return url.set(drivername="postgresql+psycopg", query=_POSTGRESQL_DEFAULTS | dict(url.query))


def _begin_postgresql(connection: sa.Connection) -> None:
    # Else a machine that vanishes in the middle of a transaction would keep its locks for hours.
    # LOCAL, because behind a pooler each transaction may get another session, which others share.
    connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '3min'")


def _check_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        needed = ".".join(map(str, _OLDEST_SQLITE))
        raise SettingsError(
            f"This Python uses SQLite {sqlite3.sqlite_version}, and onnxray needs {needed} or later. "
            "Use a Python with a newer SQLite, or set ONNXRAY_DATABASE_URL to a PostgreSQL database."
        )


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # The driver's own BEGIN comes too late and loses updates.
    for pragma in ("busy_timeout=60000", "journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin_sqlite(connection: sa.Connection) -> None:
    reading = connection.get_execution_options().get("reading")
    connection.exec_driver_sql("BEGIN" if reading else "BEGIN IMMEDIATE")
