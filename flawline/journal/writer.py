"""Write access to the journal, and pruning to its size and age limits."""

import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Literal

from flawline.common.data_directory import DataLayout
from flawline.common.errors import InputError
from flawline.journal import lots
from flawline.journal.crops import is_stored_in_colour
from flawline.journal.damage import guard_decoder
from flawline.journal.reader import (
    RARE_EVENT_CONDITION,
    JournalReader,
    check_version,
    read_journal_id,
    read_state,
    translate_sqlite_errors,
)

SCHEMA = """
    CREATE TABLE journal (id TEXT NOT NULL);
    CREATE TABLE events (seq INTEGER PRIMARY KEY, type TEXT NOT NULL, body TEXT NOT NULL);
    CREATE TABLE crops (seq INTEGER PRIMARY KEY, width INTEGER NOT NULL, pixels BLOB NOT NULL);
    CREATE TABLE turned_down (id INTEGER PRIMARY KEY, body TEXT NOT NULL, width INTEGER NOT NULL, pixels BLOB NOT NULL);
    CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL);
"""
INDEXES = f"CREATE INDEX IF NOT EXISTS rare_events ON events (type) WHERE {RARE_EVENT_CONDITION};"
PART_IDS_SCHEMA = """
    CREATE TABLE IF NOT EXISTS part_ids (seq INTEGER PRIMARY KEY, part_id TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS part_ids_by_id ON part_ids (part_id);
"""
INITIAL_VERSION = 1
COLOUR_VERSION = 2
PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",  # every commit is synced
    "wal_autocheckpoint = 400",  # small checkpoints cause short pauses
    "cache_size = -32000",  # in KiB; pages of a transaction that exceeds the cache are written twice
    "secure_delete = OFF",
    f"journal_size_limit = {32 << 20}",  # a WAL that each commit extends again is a third slower
)
USED_BYTES_QUERY = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
MAX_SUPPRESSED_SAMPLES = 500
ROWS_PER_STATEMENT = 32
PRUNE_BATCH_SIZE = 200
EXPIRE_BATCH_SIZE = 1000
SIZE_CHECK_INTERVAL_BYTES = 256 << 10
LOT_BYTES_KEY = "lot bytes"


@dataclass
class JournalBatch:
    """The rows that one transaction writes."""

    events: list[tuple[int, bytes, bytes]] = field(default_factory=list)
    """Each is (seq, topic, JSON)."""
    crops: list[tuple[int, int, bytes]] = field(default_factory=list)
    """Each is (seq, width, pixels), with the last two from `encode_crop`."""
    suppressed_regions: list[tuple[bytes, int, bytes]] = field(default_factory=list)
    """Each is (JSON, width, pixels)."""
    part_ids: list[tuple[int, str]] = field(default_factory=list)
    """For each part outside a lot: the `seq` of its `part` or `gap` event, and its id."""
    state: dict[str, bytes] = field(default_factory=dict)
    lot_rows: dict[str, list[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(list))
    """By table name, with the columns of `lots.ROW_PLACEHOLDERS`."""

    @property
    def has_colour_crops(self) -> bool:
        """Whether any crop is RGB. A crop in `lot_rows` or `state` is a copy of one from `crops`."""
        return any(is_stored_in_colour(width) for _, width, _ in chain(self.crops, self.suppressed_regions))


class JournalWriter:
    """The daemon's connection to its journal, which it creates if necessary.

    `event_bytes` and `crop_bytes` count what this instance has written. `lot_bytes` is the size of the lot tables,
    which does not count towards `max_bytes`.

    Any one thread may write at a time. Meanwhile, another may call `read_state`.
    """

    def __init__(self, data_dir: Path, max_bytes: float) -> None:
        self.max_bytes = max_bytes
        self.event_bytes = 0
        self.crop_bytes = 0
        self._data_dir = data_dir
        self._bytes_since_size_check = SIZE_CHECK_INTERVAL_BYTES
        path = DataLayout(data_dir).journal_file
        with translate_sqlite_errors(path):
            self._database = sqlite3.connect(path, timeout=0.25, isolation_level=None, check_same_thread=False)
            self._initialize_database(path)
            stored_lot_bytes = self.read_state(LOT_BYTES_KEY).get("", b"0")
            self.lot_bytes: int = guard_decoder(lambda: int(stored_lot_bytes), "the size of the lots")()
            self.id = read_journal_id(self._database, path)
            self.last_seq: int = self._query_value("SELECT max(seq) FROM events") or 0

    def read_state(self, prefix: str) -> dict[str, bytes]:
        """Return the non-empty state values whose key starts with `prefix`, by the remainder of the key."""
        return read_state(self._database, prefix)

    def write_batch(self, batch: JournalBatch, before_sync: Callable[[], None] = lambda: None) -> None:
        """Commit `batch` atomically and durably. After a `sqlite3.Error`, the same batch may be written again.

        `before_sync` is called when only the write to the disk remains, which does not need the GIL.
        """
        event_bytes = sum(len(row[2]) for row in batch.events)
        crop_bytes = sum(len(row[2]) for row in batch.crops)
        with self._open_transaction():
            if batch.has_colour_crops and self._query_value("PRAGMA user_version") < COLOUR_VERSION:
                self._database.execute(f"PRAGMA user_version = {COLOUR_VERSION}")
            self._insert_rows("events", "(?, CAST(? AS TEXT), CAST(? AS TEXT))", batch.events)
            self._insert_rows("crops", "(?, ?, ?)", batch.crops)
            self._insert_rows("part_ids", "(?, ?)", batch.part_ids)
            self._insert_rows("state", "(?, ?)", list(batch.state.items()))
            if batch.suppressed_regions:
                self._insert_rows("turned_down", "(NULL, CAST(? AS TEXT), ?, ?)", batch.suppressed_regions)
                self._database.execute(
                    f"DELETE FROM turned_down WHERE id <= last_insert_rowid() - {MAX_SUPPRESSED_SAMPLES}"
                )
            if batch.lot_rows:
                with self._track_lot_bytes():
                    for table, rows in batch.lot_rows.items():
                        self._insert_rows(table, lots.ROW_PLACEHOLDERS[table], rows)
            self._bytes_since_size_check += event_bytes + crop_bytes
            if self._bytes_since_size_check >= SIZE_CHECK_INTERVAL_BYTES:
                self._prune_to_size(batch.events[0][0] if batch.events else self.last_seq)
            before_sync()
        if batch.events:
            self.last_seq = batch.events[-1][0]
        self.event_bytes += event_bytes
        self.crop_bytes += crop_bytes

    def delete_expired(self, table: Literal["events", "crops"], before: datetime) -> bool:
        """Delete one batch of rows older than `before`, and return whether more may remain.

        The newest event is never deleted, because it determines the next `seq`.
        """
        oldest_seq = self._query_value(f"SELECT min(seq) FROM {table}") or self.last_seq
        cursor = self._database.execute(
            "SELECT seq, json_extract(body, '$.time') FROM events WHERE seq >= ? AND seq < ? ORDER BY seq LIMIT ?",
            (oldest_seq, self.last_seq, EXPIRE_BATCH_SIZE),
        )
        with closing(cursor):
            expired_rows = list(takewhile(lambda row: datetime.fromisoformat(row[1]) < before, cursor))
        if expired_rows:
            with self._open_transaction():
                for name in ("events", "crops", "part_ids") if table == "events" else ("crops",):
                    self._database.execute(f"DELETE FROM {name} WHERE seq <= ?", (expired_rows[-1][0],))
        return len(expired_rows) == EXPIRE_BATCH_SIZE

    def delete_expired_lots(self, max_bytes: float, before: datetime | None) -> bool:
        """Delete one batch of the oldest closed lot's rows, and return whether any was due.

        A lot is due if it was closed before `before` or the lots exceed `max_bytes`. It is hidden from readers at
        once, and later calls complete its deletion.
        """
        query = "SELECT name, kept, closed FROM lots WHERE closed IS NOT NULL ORDER BY lot LIMIT 1"
        if not (row := self._database.execute(query).fetchone()):
            return False
        name, is_visible, closed_at = row
        is_expired = before is not None and datetime.fromisoformat(closed_at) < before
        if is_visible and self.lot_bytes <= max_bytes and not is_expired:
            return False
        with self._open_transaction(), self._track_lot_bytes():
            self._database.execute("UPDATE lots SET kept = 0 WHERE name = ?", (name,))
            for table in reversed(lots.ROW_PLACEHOLDERS):
                statement = f"""DELETE FROM {table} WHERE rowid IN (
                    SELECT rowid FROM {table} WHERE lot IN (SELECT lot FROM lots WHERE name = ?) LIMIT ?)"""
                if self._database.execute(statement, (name, PRUNE_BATCH_SIZE)).rowcount == PRUNE_BATCH_SIZE:
                    break
        return True

    def read_lot_record(self, lot_id: int) -> lots.LotRecord | None:
        """Return the record with `lot_id`, or None if it is not stored."""
        row = self._database.execute("SELECT body FROM lots WHERE lot = ?", (lot_id,)).fetchone()
        return lots.decode_lot_record(row[0]) if row else None

    def close(self) -> None:
        """Checkpoint and close the journal.

        A read-only connection is closed last, so that SQLite leaves its -wal and -shm files. Without them, reading
        the journal would need write access to its directory.
        """
        with suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        with closing(self._database), suppress(InputError), closing(JournalReader(self._data_dir)):
            self._database.close()

    def _initialize_database(self, path: Path) -> None:
        if not self._query_value("SELECT count(*) FROM sqlite_schema"):
            insert_id = f"INSERT INTO journal VALUES ('{uuid.uuid4().hex}')"
            self._database.executescript(
                f"BEGIN; {SCHEMA} {insert_id}; PRAGMA user_version = {INITIAL_VERSION}; COMMIT"
            )
        check_version(self._database, path)
        for pragma in PRAGMAS:
            self._database.execute(f"PRAGMA {pragma}")
        self._database.executescript(f"BEGIN; {INDEXES} {PART_IDS_SCHEMA} {lots.SCHEMA} COMMIT")

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        previous_lot_bytes = self.lot_bytes
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error:
            self.lot_bytes = previous_lot_bytes
            raise

    @contextmanager
    def _track_lot_bytes(self) -> Iterator[None]:
        """Add the change in database size during the context to `lot_bytes`."""
        previous_used_bytes = self._query_value(USED_BYTES_QUERY)
        yield
        if added_bytes := self._query_value(USED_BYTES_QUERY) - previous_used_bytes:
            self.lot_bytes += added_bytes
            self._insert_rows("state", "(?, ?)", [(LOT_BYTES_KEY, b"%d" % self.lot_bytes)])

    def _insert_rows(self, table: str, placeholder: str, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert or replace many rows per statement: `executemany` would release and reacquire the GIL for each."""
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            chunk = rows[start : start + ROWS_PER_STATEMENT]
            placeholders = ",".join([placeholder] * len(chunk))
            self._database.execute(f"REPLACE INTO {table} VALUES {placeholders}", [*chain(*chunk)])

    def _prune_to_size(self, first_protected_seq: int) -> None:
        """Delete the oldest crops until only the newest 2% of the events have theirs, then the oldest events."""
        self._bytes_since_size_check = 0
        while self._query_value(USED_BYTES_QUERY) - self.lot_bytes > self.max_bytes:
            oldest_event_seq = self._query_value("SELECT min(seq) FROM events") or first_protected_seq
            if oldest_event_seq >= first_protected_seq:
                return
            oldest_crop_seq = self._query_value("SELECT min(seq) FROM crops") or first_protected_seq
            first_retained_crop_seq = first_protected_seq - (first_protected_seq - oldest_event_seq) // 50
            if oldest_crop_seq < first_retained_crop_seq:
                stop_seq = min(oldest_crop_seq + PRUNE_BATCH_SIZE, first_retained_crop_seq)
            else:
                stop_seq = min(oldest_event_seq + PRUNE_BATCH_SIZE, first_protected_seq)
                self._database.execute("DELETE FROM events WHERE seq < ?", (stop_seq,))
                self._database.execute("DELETE FROM part_ids WHERE seq < ?", (stop_seq,))
            self._database.execute("DELETE FROM crops WHERE seq < ?", (stop_seq,))

    def _query_value(self, query: str) -> Any:
        return self._database.execute(query).fetchone()[0]
