"""The run store: one SQLite file that many runs write and `axo runs` reads. Imports no torch.

It keeps SQLite's rollback journal, because home folders on clusters are often network file systems, on which the
write-ahead log does not work. Transactions are short, and no connection stays open between them.
"""

import json
import math
import os
import socket
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from platformdirs import user_data_path

SCHEMA_VERSION = 1
HEARTBEAT_SECONDS = 30
SILENCE_SECONDS = 600  # after which a run on another machine counts as killed
_APPLICATION_ID = 0x41584F52  # "AXOR"
_SCHEMA = (
    """CREATE TABLE runs (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, status TEXT NOT NULL, error TEXT, output_dir TEXT NOT NULL,
        step INTEGER NOT NULL, max_steps INTEGER NOT NULL, started REAL NOT NULL, updated REAL NOT NULL,
        host TEXT NOT NULL, pid INTEGER NOT NULL, settings TEXT NOT NULL, seconds REAL NOT NULL)""",
    """CREATE TABLE metrics (
        run_id TEXT NOT NULL REFERENCES runs ON DELETE CASCADE, key TEXT NOT NULL, step INTEGER NOT NULL, value,
        PRIMARY KEY (run_id, key, step)) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)

Curve = list[tuple[int, float]]


class StoreError(ValueError):
    """The store cannot be read or written."""


class StoreLockedError(StoreError):
    """Another process holds the store's lock. Trying again may work."""


@dataclass(frozen=True)
class Run:
    id: str
    name: str
    status: str  # running, completed, failed or killed
    error: str | None
    output_dir: str
    step: int
    max_steps: int
    started: float
    updated: float
    seconds: float  # spent running, without the waits before resumes
    settings: dict[str, object]


def default_store_path() -> Path:
    """`axo/runs.db` in the user's data folder."""
    return Path(os.environ.get("XDG_DATA_HOME") or user_data_path(), "axo", "runs.db")


@contextmanager
def open_store(path: Path, *, write: bool = False, timeout: float = 5.0) -> Iterator["RunStore"]:
    """One transaction on the store at `path`, which only `write` creates. It waits `timeout` seconds for a lock."""
    try:
        if write:
            path.parent.mkdir(parents=True, exist_ok=True)
        # Even a reader opens it for writing where it may, so that it can roll back what a killed writer left.
        uri = f"{path.resolve().as_uri()}?mode={'rwc' if write else 'rw'}"
        with closing(sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if _has_schema(db, path):
                yield RunStore(db)
            else:
                with closing(sqlite3.connect(":memory:")) as scratch:  # a reader leaves an empty file as it is
                    for statement in _SCHEMA:
                        (db if write else scratch).execute(statement)
                    yield RunStore(db if write else scratch)
            db.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            raise StoreLockedError(f"The run store {path} is locked by another process.") from error
        raise StoreError(f"The run store {path} cannot be {'written' if write else 'read'}: {error}.") from error


def _has_schema(db: sqlite3.Connection, path: Path) -> bool:
    if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return False
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database, not a run store. Choose another file.")
    version = db.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise StoreError(
            f"The run store {path} has schema version {version}, and this axo-core knows only {SCHEMA_VERSION}. "
            "Upgrade axo-core, or choose another file."
        )
    return True


class RunStore:
    """The queries. `open_store` makes one."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def begin(
        self, run_id: str, name: str, output_dir: str, step: int, max_steps: int, settings: Mapping[str, object]
    ) -> None:
        """Add a run of this process's. A run that exists is continued from `step`, and loses its later metrics."""
        now = time.time()
        self._db.execute(
            """INSERT INTO runs VALUES (?1, ?2, 'running', NULL, ?3, ?4, ?5, ?6, ?6, ?7, ?8, ?9, 0)
            ON CONFLICT (id) DO UPDATE SET name = ?2, status = 'running', error = NULL, output_dir = ?3, step = ?4,
            max_steps = ?5, updated = ?6, host = ?7, pid = ?8, settings = ?9""",
            (run_id, name, output_dir, step, max_steps, now, _host(), os.getpid(), json.dumps(settings)),
        )
        self._db.execute("DELETE FROM metrics WHERE run_id = ? AND step > ?", (run_id, step))

    def add(self, run_id: str, logs: Iterable[tuple[int, Mapping[str, float]]], *, replace: bool = True) -> None:
        """Add the numbers logged at each step. They are dropped if the run has been deleted meanwhile."""
        if self._db.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone():
            self._db.executemany(
                f"INSERT OR {'REPLACE' if replace else 'IGNORE'} INTO metrics VALUES (?, ?, ?, ?)",
                (
                    (run_id, key, step, value if abs(value) < 2**63 else float(value))
                    for step, numbers in logs
                    for key, value in numbers.items()
                ),
            )

    def update(self, run_id: str, step: int, status: str = "running", error: str | None = None) -> None:
        """Note how far the run has come, and that its process lives."""
        self._db.execute(
            """UPDATE runs SET step = ?1, status = ?2, error = ?3, seconds = seconds + max(?4 - updated, 0),
            updated = ?4 WHERE id = ?5""",
            (step, status, error, time.time(), run_id),
        )

    def delete(self, run_id: str) -> None:
        self._db.execute("DELETE FROM runs WHERE id = ?", (run_id,))

    def runs(self, limit: int | None = None) -> list[Run]:
        """The runs, newest first."""
        rows = self._db.execute("SELECT * FROM runs ORDER BY started DESC LIMIT ?", (-1 if limit is None else limit,))
        return [_run(row) for row in rows]

    def count(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM runs").fetchone()[0])

    def find(self, prefix: str) -> Run:
        """The one run whose id starts with `prefix`."""
        start = prefix.strip().lower()
        query = "SELECT * FROM runs WHERE substr(id, 1, length(?1)) = ?1 ORDER BY started DESC"
        rows = self._db.execute(query, (start,)).fetchall() if start.isalnum() else []
        if not rows:
            raise ValueError(f"No run's id starts with {prefix!r}. `axo runs list` shows the ids.")
        if len(rows) > 1:
            some = ", ".join(row["id"] for row in rows[:5])
            raise ValueError(f"{len(rows)} runs have an id that starts with {prefix!r} ({some}). Give more of it.")
        return _run(rows[0])

    def keys(self, run_id: str) -> list[str]:
        """The names of the run's metrics. It hops along the index, so that a long run takes no longer."""
        query = """WITH RECURSIVE names(name) AS (
            SELECT '' UNION ALL
            SELECT (SELECT min(key) FROM metrics WHERE run_id = ? AND key > name) FROM names WHERE name IS NOT NULL)
            SELECT name FROM names WHERE name > ''
        """
        return [name for (name,) in self._db.execute(query, (run_id,))]

    def curve(self, run_id: str, key: str) -> Curve:
        """A metric's (step, value) pairs, in order."""
        rows = self._db.execute("SELECT step, value FROM metrics WHERE run_id=? AND key=? ORDER BY step", (run_id, key))
        return [(step, math.nan if value is None else value) for step, value in rows]  # SQLite keeps NaN as NULL

    def latest(self, run_id: str, key: str) -> float | None:
        """A metric's last value, or None if it has none."""
        query = "SELECT value FROM metrics WHERE run_id = ? AND key = ? ORDER BY step DESC LIMIT 1"
        row = self._db.execute(query, (run_id, key)).fetchone()
        return None if row is None else math.nan if row[0] is None else row[0]


def _run(row: sqlite3.Row) -> Run:
    fields = dict(row)
    host, pid = fields.pop("host"), fields.pop("pid")
    if fields["status"] == "running" and not _is_alive(host, pid, fields["updated"]):
        fields.update(status="killed", error="the process has vanished")
    return Run(**fields | {"settings": json.loads(fields["settings"])})


def _is_alive(host: str, pid: int, updated: float) -> bool:
    if host != _host():
        return time.time() - updated < SILENCE_SECONDS
    try:
        process = psutil.Process(pid)
        # A process that is younger than the run's last write has merely been given the same number.
        return bool(process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= updated + 2)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _host() -> str:
    """Names the space in which process ids mean something: a machine, or a container on it."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
