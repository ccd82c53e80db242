"""Encodes and stores the images of parts on a thread of its own.

A growing backlog of rejects changes the archiver's behaviour in this order: `ok` images wait and are then skipped,
rejects are encoded as JPEG, the thread stops pausing, and finally the sources get backpressure.
"""

import logging
import math
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import cv2

from flawline.common.data_directory import DataLayout
from flawline.core.images import MAX_JPEG_SIDE_PX, encode_jpeg, encode_png
from flawline.daemon.monitoring.preview import MAX_OUTLINES
from flawline.daemon.pipeline.part_outcome import PartOutcome
from flawline.journal.image_archive import REPAIR_ADVICE, ArchivedImage, ArchiveLimits, ImageArchiveWriter
from flawline.protocol.events import SEVERITIES
from flawline.protocol.requests import DefectOutline

MAX_QUEUED_OK_BYTES = 32e6
MAX_QUEUED_REJECT_BYTES = 64e6
MIN_BACKPRESSURE_COUNT = 4
"""Fewer rejects than this cause no backpressure, whatever their size."""
MAX_THROTTLED_BACKLOG_BYTES = 32e6
"""While more rejects than this wait, the thread does not pause."""
QUEUE_ENTRY_OVERHEAD_BYTES = 16_000
MAX_LOSSLESS_BACKLOG_BYTES = 8e6
"""While more rejects than this wait, they are encoded as JPEG, which is about ten times as fast as PNG."""
LOSSLESS_CPU_BUDGET = 0.03
"""Rejects are encoded as PNG only while the thread uses less than this fraction of one core."""
FULL_CHROMA_CPU_BUDGET = 0.08
"""The same for JPEG without chroma subsampling, which is 70% slower. Subsampled edges can look like defects."""
MAX_CPU_CREDIT_S = 0.05
MAX_DUTY_CYCLE = 0.2
"""The throttled thread's fraction of one core. Writing without a pause doubles the latency of a fast line."""
PIXELS_PER_S_UNDER_LOAD = 22e6
"""The throttled rate while inspection needs the CPU. It covers 20 parts of 1024×1024 pixels a second."""
MIN_CHARGED_PIXELS = 200_000
"""A smaller image counts as this many pixels, for the cost of its transaction."""
CHARGED_PIXELS_PER_OUTLINE = 8000
"""Tracing a defect's outline takes as long as storing this many pixels, and holds the GIL."""
MAX_BURST_S = 0.5
JPEG_QUALITY = 95
PRUNE_INTERVAL_S = 1.0
RETRY_INTERVAL_S = 10.0
LOG_INTERVAL_S = 600.0

type Encoding = Literal["png", "jpeg", "subsampled_jpeg"]

log = logging.getLogger(__name__)


class _ImageQueue:
    """A FIFO of outcomes that tracks their memory. The caller synchronises access."""

    def __init__(self, max_bytes: float) -> None:
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._entries: deque[tuple[PartOutcome, int]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_full(self) -> bool:
        return self.size_bytes >= self._max_bytes

    def push_outcome(self, outcome: PartOutcome) -> None:
        assert outcome.image is not None
        size = outcome.image.nbytes + sum(defect.crop.nbytes for defect in outcome.defects) + QUEUE_ENTRY_OVERHEAD_BYTES
        self._entries.append((outcome, size))
        self.size_bytes += size

    def peek_entry(self) -> tuple[PartOutcome, int]:
        """Return the oldest outcome and its size in bytes."""
        return self._entries[0]

    def pop_outcome(self) -> PartOutcome:
        outcome, size = self._entries.popleft()
        self.size_bytes -= size
        return outcome


class ArchiveThrottle:
    """Determines how long the archiver pauses after each step, and which encodings fit their CPU budgets."""

    def __init__(self, now_s: float) -> None:
        self._updated_s = now_s
        self._due_s = now_s
        self._credits_s_by_budget = dict.fromkeys((LOSSLESS_CPU_BUDGET, FULL_CHROMA_CPU_BUDGET), MAX_CPU_CREDIT_S)

    def select_encoding(self) -> Encoding:
        """Return the most faithful encoding whose CPU budget is not exceeded."""
        if self._credits_s_by_budget[LOSSLESS_CPU_BUDGET] > 0:
            return "png"
        return "jpeg" if self._credits_s_by_budget[FULL_CHROMA_CPU_BUDGET] > 0 else "subsampled_jpeg"

    def record_step(self, now_s: float, cpu_s: float, pixel_count: int, is_cpu_needed: bool) -> float:
        """Account for a step that stored `pixel_count` pixels and ended at `now_s`. Return the pause in seconds."""
        min_credit_s = -math.inf if is_cpu_needed else -MAX_CPU_CREDIT_S
        for budget, previous_credit_s in self._credits_s_by_budget.items():
            credit_s = previous_credit_s + budget * (now_s - self._updated_s) - cpu_s
            self._credits_s_by_budget[budget] = max(min(credit_s, MAX_CPU_CREDIT_S), min_credit_s)
        self._updated_s = now_s
        self._due_s = max(self._due_s, now_s - MAX_BURST_S)
        if is_cpu_needed and pixel_count:
            self._due_s += max(pixel_count, MIN_CHARGED_PIXELS) / PIXELS_PER_S_UNDER_LOAD
        return max(cpu_s * (1 / MAX_DUTY_CYCLE - 1), self._due_s - now_s)


class ImageArchiver:
    """Archives every rejected and uninspected part of a taught recipe, and other parts while their queues have space.

    `has_capacity` is cleared while the reject queue is full, and the caller must then stop reading frames. If the
    archive cannot be written, it stays set, and rejects that exceed the queue are skipped.
    While `is_cpu_needed` returns true, the throttled thread keeps to `PIXELS_PER_S_UNDER_LOAD`.
    """

    def __init__(
        self,
        data_dir: Path,
        journal_id: str,
        get_limits: Callable[[], ArchiveLimits],
        is_cpu_needed: Callable[[], bool],
    ) -> None:
        self.skipped_ok_count = 0
        self.skipped_reject_count = 0
        self.has_capacity = threading.Event()
        self.has_capacity.set()
        self._data_dir = data_dir
        self._path = DataLayout(data_dir).image_archive_file
        self._journal_id = journal_id
        self._get_limits = get_limits
        self._is_cpu_needed = is_cpu_needed
        self._reject_queue = _ImageQueue(MAX_QUEUED_REJECT_BYTES)
        self._untaught_reject_queue = _ImageQueue(MAX_QUEUED_REJECT_BYTES)
        self._ok_queue = _ImageQueue(MAX_QUEUED_OK_BYTES)
        self._queues_by_priority = (self._reject_queue, self._untaught_reject_queue, self._ok_queue)
        self._has_failed = False
        self._lock = threading.Lock()
        self._has_work = threading.Event()
        self._is_unthrottled = threading.Event()
        self._closed = threading.Event()
        self._writer: ImageArchiveWriter | None = None
        self._next_log_s = 0.0
        self._thread = threading.Thread(target=self._process_queues, name="archive", daemon=True)
        self._thread.start()

    def submit_parts(self, outcomes: Iterable[PartOutcome]) -> None:
        """Queue the images of committed `outcomes`. It never waits for the encoder or the disk."""
        limits = self._get_limits()
        with self._lock:
            for outcome in outcomes:
                queue = self._select_queue(outcome)
                quota_bytes = limits.ok_bytes if queue is self._ok_queue else limits.reject_bytes
                if outcome.image is None or not quota_bytes:
                    continue
                if queue.is_full and (self._has_failed or queue is not self._reject_queue):
                    self._count_skipped(outcome)
                else:
                    queue.push_outcome(outcome)
            self._update_flow_control()
        self._has_work.set()

    def close(self) -> None:
        """Store the queued images, and end the thread."""
        with self._lock:
            self._closed.set()
            self._update_flow_control()
        self._has_work.set()
        self._thread.join()

    def _select_queue(self, outcome: PartOutcome) -> _ImageQueue:
        if outcome.part.verdict == "ok":
            return self._ok_queue
        return self._reject_queue if outcome.is_taught else self._untaught_reject_queue

    def _count_skipped(self, outcome: PartOutcome) -> None:
        if outcome.part.verdict == "ok":
            self.skipped_ok_count += 1
        else:
            self.skipped_reject_count += 1

    def _update_flow_control(self) -> None:
        """Derive `has_capacity` and `_is_unthrottled` from the reject queue. The caller holds the lock."""
        queue = self._reject_queue
        _set_event(self.has_capacity, self._has_failed or not queue.is_full or len(queue) < MIN_BACKPRESSURE_COUNT)
        _set_event(self._is_unthrottled, self._closed.is_set() or queue.size_bytes > MAX_THROTTLED_BACKLOG_BYTES)

    def _process_queues(self) -> None:
        throttle = ArchiveThrottle(time.monotonic())
        while not self._closed.is_set() or any(self._queues_by_priority):
            started_cpu_s = time.thread_time()
            is_throttled = not self._is_unthrottled.is_set()
            try:
                pixel_count = self._run_step(throttle.select_encoding())
            except Exception as error:  # if the thread ended, the backpressure would never end
                self._recover_from_error(error)
                continue
            cpu_s = time.thread_time() - started_cpu_s
            is_rate_limited = is_throttled and self._is_cpu_needed()
            self._is_unthrottled.wait(throttle.record_step(time.monotonic(), cpu_s, pixel_count, is_rate_limited))
            self._log_skipped_rejects()
        if self._writer:
            self._writer.close()

    def _run_step(self, best_encoding: Encoding) -> int:
        """Store one image, or else prune the archive, or else wait for work. Return the cost in pixels."""
        self._has_work.clear()
        if queue := next(filter(None, self._queues_by_priority), None):
            return self._store_oldest_image(queue, best_encoding)
        if not (self._path.exists() and self._get_writer().prune_images(self._get_limits())):
            self._has_work.wait(0 if self._closed.is_set() else PRUNE_INTERVAL_S)
        return 0

    def _store_oldest_image(self, queue: _ImageQueue, best_encoding: Encoding) -> int:
        """Store the oldest image of `queue`, and return its cost in pixels. It stays queued if the write fails."""
        with self._lock:
            outcome, size = queue.peek_entry()
            is_behind = queue.size_bytes - size > MAX_LOSSLESS_BACKLOG_BYTES or size > MAX_THROTTLED_BACKLOG_BYTES
        needs_jpeg = best_encoding == "png" and (is_behind or queue is self._ok_queue)
        pixel_count = 0
        try:
            image = _encode_outcome(outcome, "jpeg" if needs_jpeg else best_encoding)
            self._get_writer().write_image(image, self._get_limits())
            pixel_count = image.width * image.height + CHARGED_PIXELS_PER_OUTLINE * len(image.defects)
        except (cv2.error, sqlite3.DataError) as error:  # a retry of this image would fail too
            log.error("%s: the image of event %d cannot be archived (%s)", self._path, outcome.part.seq, error)
        with self._lock:
            queue.pop_outcome()
            if not pixel_count:
                self._count_skipped(outcome)
            self._has_failed = False
            self._update_flow_control()
        return pixel_count

    def _recover_from_error(self, error: Exception) -> None:
        """End the backpressure and close the writer, which the next step reopens. At shutdown, empty the queues."""
        log.error("%s: images cannot be archived (%s); %s", self._path, error, REPAIR_ADVICE)
        with self._lock:
            self._has_failed = True
            for queue in self._queues_by_priority:
                while queue and self._closed.is_set():
                    self._count_skipped(queue.pop_outcome())
            self._update_flow_control()
        if self._writer:
            self._writer.close()
            self._writer = None
        self._closed.wait(RETRY_INTERVAL_S)

    def _get_writer(self) -> ImageArchiveWriter:
        self._writer = self._writer or ImageArchiveWriter(self._data_dir, self._journal_id)
        return self._writer

    def _log_skipped_rejects(self) -> None:
        if self.skipped_reject_count and time.monotonic() >= self._next_log_s:
            self._next_log_s = time.monotonic() + LOG_INTERVAL_S
            log.info("the image archive has skipped %d rejected or uninspected parts so far", self.skipped_reject_count)


def _set_event(event: threading.Event, is_set: bool) -> None:
    if is_set:
        event.set()
    else:
        event.clear()


def _encode_outcome(outcome: PartOutcome, encoding: Encoding) -> ArchivedImage:
    image = outcome.image
    assert image is not None
    is_lossless = encoding == "png" or max(image.shape) > MAX_JPEG_SIDE_PX
    worst_first = sorted(
        zip(outcome.defects, outcome.severities, strict=True), key=lambda pair: -SEVERITIES.index(pair[1])
    )
    return ArchivedImage(
        part=outcome.part,
        width=image.shape[1],
        height=len(image),
        media_type="image/png" if is_lossless else "image/jpeg",
        content=encode_png(image) if is_lossless else encode_jpeg(image, image.size, JPEG_QUALITY, encoding == "jpeg"),
        defects=[
            DefectOutline(label=defect.label, polygons=defect.region.compute_polygons(), severity=severity)
            for defect, severity in worst_first[:MAX_OUTLINES]
        ],
    )
