"""The image archive: one image per part and camera, in an SQLite file beside the journal.

The file is separate so that writing images never delays the journal's commits.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from flawline.common.data_directory import DataLayout
from flawline.common.errors import InputError
from flawline.journal.reader import JournalReader
from flawline.protocol.events import Verdict
from flawline.protocol.requests import DefectOutline

if TYPE_CHECKING:
    from flawline.core.frames import Image

PRAGMAS = (
    "page_size = 16384",
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "synchronous = NORMAL",
    "wal_autocheckpoint = 64",  # the journal's commits wait while the disk syncs a checkpoint
    "secure_delete = OFF",
)
SCHEMA = """
    CREATE TABLE IF NOT EXISTS images (
        id INTEGER PRIMARY KEY, journal TEXT NOT NULL, seq INTEGER NOT NULL, part_id TEXT, is_ok INTEGER NOT NULL,
        size INTEGER NOT NULL, time_s REAL NOT NULL, part BLOB NOT NULL, image BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS images_by_seq ON images (seq);
    CREATE INDEX IF NOT EXISTS images_by_part_id ON images (part_id) WHERE part_id IS NOT NULL;
    CREATE INDEX IF NOT EXISTS images_by_age ON images (is_ok, id, size, time_s);
"""
ROW_OVERHEAD_BYTES = 256
PRUNE_BATCH_SIZE = 16
REPAIR_ADVICE = "check the disk, or move the file away to start a new image archive"


class ArchivedPart(msgspec.Struct, frozen=True):
    """The fields of a `part` event that the archive stores with its image. `time_s` is Unix time."""

    seq: int
    camera: str
    recipe: str
    frame: int
    part_id: str | None
    verdict: Verdict
    cause: str | None
    score: float | None
    time_s: float


class ArchivedImage(msgspec.Struct, frozen=True):
    """A part's full-size image as a PNG or JPEG file, with the outlines of its defects."""

    part: ArchivedPart
    width: int
    height: int
    media_type: str
    content: bytes
    defects: list[DefectOutline]

    def decode_pixels(self) -> Image:
        """Return the grey or RGB image."""
        import cv2
        import numpy as np

        from flawline.core.colour import swap_red_and_blue

        pixels = cv2.imdecode(np.frombuffer(self.content, np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise InputError(f"the archived image of event {self.part.seq} is damaged")
        return swap_red_and_blue(pixels)


class ArchiveLimits(NamedTuple):
    """The quotas of the archive. Uninspected parts count as rejects."""

    ok_bytes: float
    reject_bytes: float
    total_bytes: float
    min_time_s: float
    """The Unix time before which images have expired."""


class ImageArchiveWriter:
    """The daemon's connection to the archive. Its methods raise `sqlite3.Error`.

    Each row names its journal, because a new journal in the same data directory reuses sequence numbers.
    """

    def __init__(self, data_dir: Path, journal_id: str) -> None:
        self._path = DataLayout(data_dir).image_archive_file
        self._journal_id = journal_id
        self._database = sqlite3.connect(self._path)
        try:
            for pragma in PRAGMAS:
                self._database.execute(f"PRAGMA {pragma}")
            self._database.executescript(f"BEGIN; {SCHEMA} COMMIT")
            sizes = self._database.execute("SELECT is_ok, sum(size) FROM images GROUP BY is_ok").fetchall()
        except sqlite3.Error:
            self._database.close()
            raise
        self._sizes: dict[bool, int] = {True: 0, False: 0} | dict(sizes)

    def write_image(self, image: ArchivedImage, limits: ArchiveLimits) -> None:
        """Store `image`, in the space of the oldest images if a quota is reached."""
        part = image.part
        is_ok = part.verdict == "ok"
        encoded_image = msgspec.msgpack.encode(image)
        size = len(encoded_image) + ROW_OVERHEAD_BYTES
        encoded_part = msgspec.msgpack.encode(part)
        row = (self._journal_id, part.seq, part.part_id, is_ok, size, part.time_s, encoded_part, encoded_image)
        self._sizes[is_ok] += size
        with self._database:
            self._delete_batch(limits)  # before the insert, so that the insert reuses the pages
            self._database.execute("INSERT INTO images VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)

    def prune_images(self, limits: ArchiveLimits) -> bool:
        """Delete one batch of the images that exceed `limits`, and return whether there was any."""
        with self._database:
            return self._delete_batch(limits)

    def close(self) -> None:
        """Close the archive. A read-only connection is closed last, for the reason that `JournalWriter.close` gives."""
        with closing(self._database), suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            with closing(_connect_read_only(self._path)) as reader:
                reader.execute("PRAGMA user_version").fetchall()
                self._database.close()

    def _delete_batch(self, limits: ArchiveLimits) -> bool:
        """Delete the oldest images. Under `total_bytes`, rejects are deleted only when no `ok` image is left."""
        reject_quota = min(limits.reject_bytes, limits.total_bytes)
        ok_quota = min(limits.ok_bytes, limits.total_bytes - self._sizes[False])
        deleted_ids = []
        query = "SELECT id, size, time_s FROM images WHERE is_ok = ? ORDER BY id LIMIT ?"
        for is_ok, quota in ((True, ok_quota), (False, reject_quota)):
            for row_id, size, time_s in self._database.execute(query, (is_ok, PRUNE_BATCH_SIZE)).fetchall():
                if self._sizes[is_ok] <= quota and time_s >= limits.min_time_s:
                    break
                self._sizes[is_ok] -= size
                deleted_ids.append((row_id,))
            if len(deleted_ids) == PRUNE_BATCH_SIZE:
                break
        if deleted_ids:
            self._database.executemany("DELETE FROM images WHERE id = ?", deleted_ids)
        return bool(deleted_ids)


def read_archived_image(journal: JournalReader, seq: int) -> ArchivedImage | None:
    """Return the image of the `part` event `seq`, or None if it is not archived."""
    images = _query_archive(journal, ArchivedImage, "SELECT image FROM images WHERE journal = ? AND seq = ?", seq)
    return images[0] if images else None


def find_archived_parts(journal: JournalReader, part_id: str, max_count: int) -> list[ArchivedPart]:
    """Return the newest `max_count` archived parts with `part_id`, newest first."""
    query = "SELECT part FROM images WHERE journal = ? AND part_id = ? ORDER BY id DESC LIMIT ?"
    return _query_archive(journal, ArchivedPart, query, part_id, max_count)


def _connect_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)


def _query_archive[T](journal: JournalReader, value_type: type[T], query: str, *parameters: Any) -> list[T]:
    """Return the decoded values of a one-column `query`, whose first parameter is the journal's id."""
    path = DataLayout(journal.data_dir).image_archive_file
    if not path.is_file():
        return []
    try:
        with closing(_connect_read_only(path)) as database:
            if not database.execute("SELECT 1 FROM sqlite_schema").fetchall():  # the daemon is creating it
                return []
            rows = database.execute(query, (journal.id, *parameters)).fetchall()
        return [msgspec.msgpack.decode(value, type=value_type) for (value,) in rows]
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise InputError(f"{path}: {error}; {REPAIR_ADVICE}") from None
