"""The loop that collects all cameras' results, commits them to the journal, and then publishes them."""

import logging
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from flawline.common.clock import sleep_until
from flawline.common.errors import InputError
from flawline.common.systemd import SystemdNotifier
from flawline.daemon.archiver import ImageArchiver
from flawline.daemon.config import DaemonConfig
from flawline.daemon.control.recordings import RecordingManager
from flawline.daemon.monitoring.latency import LatencyHistogram
from flawline.daemon.part_counter import PartCounter
from flawline.daemon.pipeline.camera_pipeline import CameraPipeline, PendingCommit
from flawline.daemon.pipeline.emitter import CommitBatch
from flawline.daemon.transport.publisher import EventPublisher
from flawline.inspection.stopwatch import Stopwatch
from flawline.journal.part_tally import PART_TALLY_KEY, decode_part_tally
from flawline.journal.writer import JournalBatch, JournalWriter
from flawline.protocol.events import list_part_cameras
from flawline.recording.steps import Step

MIN_COMMIT_INTERVAL_S = 0.004
"""Under load, frames share a commit. After an idle period, the first frame is committed at once."""
UNPACED_COMMIT_INTERVAL_S = 0.012
"""Replaces it while every source waits for the daemon, since throughput then matters and latency does not."""
MIN_OVERLAPPED_EVENT_COUNT = 256
"""While a batch of this size is written, the next one is collected. For a smaller one, that would only add latency."""
POLL_INTERVAL_S = 0.05
JOURNAL_RETRY_INTERVAL_S = 0.1

log = logging.getLogger(__name__)


class _CollectedResults(msgspec.Struct, frozen=True):
    """One batch, with the pipelines that changed it and the recording steps that it completes."""

    batch: CommitBatch
    pending_commits: dict[CameraPipeline, PendingCommit]
    steps: list[Step]


class CommitLoop:
    """The daemon's main thread calls `commit_results` repeatedly. `run_periodic_tasks` is called between commits."""

    def __init__(
        self,
        config: DaemonConfig,
        pipelines: Sequence[CameraPipeline],
        journal: JournalWriter,
        publisher: EventPublisher,
        archiver: ImageArchiver,
        recordings: RecordingManager,
        notifier: SystemdNotifier,
        run_periodic_tasks: Callable[[], None],
    ) -> None:
        self._data_dir = config.data_dir
        self._pipelines = pipelines
        self._journal = journal
        self._publisher = publisher
        self._archiver = archiver
        self._recordings = recordings
        self._notifier = notifier
        self._run_periodic_tasks = run_periodic_tasks
        self._part_cameras = list_part_cameras({name: camera.unit for name, camera in config.cameras.items()})
        self._part_counter = PartCounter(decode_part_tally(journal.read_state(PART_TALLY_KEY)), self._part_cameras)
        self._journal_executor = ThreadPoolExecutor(1, "journal")
        self.result_ready = threading.Event()
        """The pipelines set it whenever a task completes."""
        self.latencies = LatencyHistogram()
        """From a frame's arrival to the publication of each of its `part` and `defect` events."""
        self.stopwatch = Stopwatch()
        """The time spent on writing the journal and on publishing."""

    def commit_results(self) -> None:
        """Commit the results that are ready, or wait up to `POLL_INTERVAL_S` if there are none."""
        running_pipelines = [pipeline for pipeline in self._pipelines if not pipeline.has_ended]
        self.result_ready.clear()
        started_s = time.monotonic()
        self._publisher.poll_subscriptions()
        results = self._collect_results(self._journal.last_seq)
        if not results:
            self._run_periodic_tasks()
            if not any(pipeline.has_ended for pipeline in running_pipelines):
                self.result_ready.wait(POLL_INTERVAL_S)
            return
        while results := self._commit_batch(results):
            self._publisher.poll_subscriptions()
            self._run_periodic_tasks()
        self._run_periodic_tasks()
        is_unpaced = all(pipeline.camera.supports_backpressure for pipeline in self._pipelines)
        sleep_until(started_s + (UNPACED_COMMIT_INTERVAL_S if is_unpaced else MIN_COMMIT_INTERVAL_S))

    def close(self) -> None:
        """Wait for the journal's thread to end."""
        self._journal_executor.shutdown()

    def _collect_results(self, last_seq: int) -> _CollectedResults | None:
        """Return the results that are ready as a batch whose events follow `last_seq`, or None if there are none."""
        batch = CommitBatch(last_seq)
        steps: list[Step] = []
        for pipeline in self._pipelines:
            pipeline.fetch_results()
        pending_commits = {
            pipeline: pending_commit
            for pipeline in self._pipelines
            if (pending_commit := pipeline.collect_results(batch, steps))
        }
        lot_names = [
            pipeline.state.lot_statistics.name for pipeline in pending_commits if pipeline.name in self._part_cameras
        ]
        if lot_names and self._part_counter.add_outcomes(batch.part_outcomes, lot_names[0]):
            batch.entries.state[PART_TALLY_KEY] = msgspec.json.encode(self._part_counter.tally)
        return _CollectedResults(batch, pending_commits, steps) if pending_commits else None

    def _commit_batch(self, results: _CollectedResults) -> _CollectedResults | None:
        """Write `results` to the journal, and only then publish them. Return the next ones if any were collected."""
        batch = results.batch
        next_results = None
        if len(batch.entries.events) >= MIN_OVERLAPPED_EVENT_COUNT:
            next_results = self._write_while_collecting(batch)
        else:
            self._write_with_retry(batch.entries)
        self.stopwatch.restart()
        self._publisher.send_events(batch.entries.events)
        self.stopwatch.record_stage("publishing")
        if batch.part_outcomes:
            self._archiver.submit_parts(batch.part_outcomes)
        now_s = time.monotonic()
        for arrived_s, event_count in Counter(batch.arrival_times_s).items():
            self.latencies.add_samples(now_s - arrived_s, event_count)
        for pipeline, pending_commit in results.pending_commits.items():
            pipeline.confirm_commit(pending_commit)
        self._recordings.add_steps(results.steps)
        return next_results

    def _write_while_collecting(self, batch: CommitBatch) -> _CollectedResults | None:
        """Write `batch` on the journal's thread, and return the results that were collected while it was synced."""
        has_reached_sync = threading.Event()
        write = self._journal_executor.submit(self._write_entries, batch.entries, has_reached_sync.set)
        write.add_done_callback(lambda _: has_reached_sync.set())  # a write that fails may never reach it
        has_reached_sync.wait()
        next_results = self._collect_results(batch.last_seq)
        try:
            write.result()
        except sqlite3.Error:
            self._write_with_retry(batch.entries)
        return next_results

    def _write_entries(self, entries: JournalBatch, before_sync: Callable[[], None] = lambda: None) -> None:
        self.stopwatch.restart()
        try:
            self._journal.write_batch(entries, before_sync)
        finally:
            self.stopwatch.record_stage("journal")

    def _write_with_retry(self, entries: JournalBatch) -> None:
        """Retry until the write succeeds or the daemon is stopped. Meanwhile, hold new frames and send only status."""
        has_failed = False
        while True:
            try:
                self._write_entries(entries)
                break
            except sqlite3.Error as error:
                message = f"{self._data_dir}: the journal cannot be written ({error}); free space or check the disk"
                if all(pipeline.gate.is_stopped for pipeline in self._pipelines):
                    raise InputError(message) from None
                if not has_failed:
                    log.error("%s", message)
                has_failed = True
                self._set_journal_failed(True)
                self._notifier.feed_watchdog(time.monotonic())  # a restart would not help, and would lose `entries`
                self._publisher.send_heartbeat()
                self._publisher.poll_subscriptions()
                time.sleep(JOURNAL_RETRY_INTERVAL_S)
        if has_failed:
            log.info("the journal can be written again")
            self._set_journal_failed(False)

    def _set_journal_failed(self, has_failed: bool) -> None:
        for pipeline in self._pipelines:
            pipeline.gate.is_journal_failed = has_failed
            pipeline.last_progress_s = time.monotonic()
