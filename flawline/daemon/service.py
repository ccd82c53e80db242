"""The daemon's life cycle: start-up, status and shutdown."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self, get_args

import msgspec

from flawline.acquisition.part_ids import announce_part
from flawline.common.clock import sleep_until
from flawline.common.errors import InputError
from flawline.common.files import parse_user_path
from flawline.common.systemd import READY, STOPPING, SystemdNotifier
from flawline.daemon.archiver import ImageArchiver
from flawline.daemon.commit_loop import CommitLoop
from flawline.daemon.config import DaemonConfig
from flawline.daemon.control.changeover import ChangeoverManager
from flawline.daemon.control.commands import CommandHandler
from flawline.daemon.control.recordings import RecordingManager, create_file_target
from flawline.daemon.data_lock import lock_data_directory
from flawline.daemon.monitoring.metrics import CameraMetrics, MetricsCollector, serve_metrics
from flawline.daemon.pipeline.camera_pipeline import CameraPipeline
from flawline.daemon.pipeline.resources import PipelineResources, archive_flat_field, archive_recipe, open_resources
from flawline.daemon.retention import RetentionManager
from flawline.daemon.transport.publisher import EventPublisher
from flawline.daemon.transport.server import RequestServer, handle_query
from flawline.daemon.transport.sockets import DaemonSockets, open_sockets
from flawline.journal.reader import JournalReader
from flawline.journal.writer import JournalWriter
from flawline.protocol.events import InspectionCounters, RecordingStatus, RunState, Status, list_part_cameras
from flawline.protocol.names import normalize_name
from flawline.protocol.requests import ControlRequest, PartRequest, QueryRequest

SUBSCRIBER_CONNECT_DELAY_S = 0.25
"""The delay before the first frame. Subscribers that wait for the daemon reconnect every 0.1 to 0.2 s."""
DRAIN_IDLE_TIMEOUT_S = 0.3
DRAIN_POLL_INTERVAL_S = 0.05
MAX_DRAIN_S = 10.0

log = logging.getLogger(__name__)


class RunSummary(InspectionCounters, kw_only=True):
    """The JSON line that `run` prints when it ends."""

    megapixels_per_s: float
    latency_ms_p99: float
    recording: RecordingStatus | msgspec.UnsetType = msgspec.UNSET


class Daemon:
    """Use it as `with Daemon(config) as daemon: daemon.run()`. Bad input raises `InputError` before anything changes.

    `reload_config` returns the current content of the config file. `resources` replaces the recipes and sources that
    `config` names. With `lot_name`, the run starts in that lot, and closes the open lot when all sources have ended.
    """

    def __init__(
        self,
        config: DaemonConfig,
        reload_config: Callable[[], DaemonConfig] | None = None,
        resources: Mapping[str, PipelineResources] | None = None,
        lot_name: str | None = None,
    ) -> None:
        self._config = config
        self._lot_name = None if lot_name is None else normalize_name(lot_name)
        self._run_id = uuid.uuid4().hex
        self._notifier = SystemdNotifier()
        self._is_reload_requested = False
        self._has_notified_ready = False
        self.elapsed_s = 0.0
        """The time from the first frame to the last event, once `run` has returned."""
        data_dir = parse_user_path(config.data_dir)
        file_target = create_file_target(config)
        with ExitStack() as stack:
            stack.enter_context(lock_data_directory(data_dir))
            sockets = stack.enter_context(open_sockets(config, data_dir))
            self.endpoints = sockets.endpoints
            self._bound_s = time.monotonic()
            if config.metrics:
                registry, metrics_url = stack.enter_context(serve_metrics(config.metrics, config.metrics_token))
                self.endpoints["metrics"] = metrics_url
            self._open_pipelines(stack, data_dir, resources or stack.enter_context(open_resources(config, data_dir)))
            self._changeovers = ChangeoverManager(config, reload_config or (lambda: config), self.pipelines)
            self._changeovers.set_initial_lot(self._lot_name)
            if file_target or config.recording.start:
                self._recordings.start_recording(config.recording.keep, file_target)
            self._publisher = EventPublisher(sockets.events, self._report_status)
            self._commit_loop = stack.enter_context(closing(self._create_commit_loop()))
            if config.metrics:
                stopwatch = self._commit_loop.stopwatch
                registry.register(MetricsCollector(self.get_status, self._get_camera_metrics, stopwatch))
            self._start_servers(stack, data_dir, sockets)
            self._exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def run(self) -> RunSummary:
        """Inspect until every source ends or `stop` is called, report every frame that was read, and summarize."""
        sources = ", ".join(camera.source for camera in self._config.cameras.values())
        log.info("inspecting %s; events on %s", sources, self.endpoints["publish"])
        sleep_until(self._bound_s + SUBSCRIBER_CONNECT_DELAY_S)
        self._publisher.poll_subscriptions()
        started_s = time.monotonic()
        for pipeline in self.pipelines:
            pipeline.start(self._config.threads, self._commit_loop.result_ready)
        try:
            while any(pipeline.has_pending_work for pipeline in self.pipelines):
                self._commit_loop.commit_results()
            if self._lot_name:
                self._close_finished_lot()
        finally:
            self.stop()
        self._notifier.send_message(STOPPING)
        self.elapsed_s = time.monotonic() - started_s
        recording_status = self._recordings.stop_recording()
        self._drain_subscribers()
        pixel_count = sum(pipeline.router.pixel_count for pipeline in self.pipelines)
        return RunSummary(
            **msgspec.structs.asdict(self.get_status().counters),
            megapixels_per_s=round(pixel_count / 1e6 / self.elapsed_s, 1),
            latency_ms_p99=self._commit_loop.latencies.compute_percentile_ms(99),
            recording=recording_status or msgspec.UNSET,
        )

    def check_frames_were_read(self) -> None:
        """After `run`, raise `InputError` if a source has ended without one usable frame."""
        for pipeline in self.pipelines:
            if reason := pipeline.gate.no_frame_reason:
                raise InputError(f"{pipeline.config.source}: no frame could be read; {reason}")

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        for pipeline in self.pipelines:
            pipeline.stop()

    def reload(self) -> None:
        """Request a reload of every camera's recipe. Safe from any thread and from a signal handler."""
        self._is_reload_requested = True

    def get_status(self) -> Status:
        """Return the current status. Its `camera`, `recipe` and `lot` are those of the first camera."""
        cameras = {pipeline.name: pipeline.get_status() for pipeline in self.pipelines}
        statuses = cameras.values()
        first_name = self.pipelines[0].name
        return Status(
            seq=self._journal.last_seq,
            time=datetime.now(UTC),
            journal=self._journal.id,
            run=self._run_id,
            ready=all(status.ready for status in statuses),
            state=min((status.state for status in statuses), key=get_args(RunState).index),
            camera=first_name,
            recipe=cameras[first_name].recipe,
            lot=cameras[first_name].lot,
            alarms=list(dict.fromkeys(alarm_type for status in statuses for alarm_type in status.alarms)),
            counters=_sum_counters(status.counters for status in statuses),
            endpoints=self.endpoints,
            cameras=cameras,
            recording=self._recordings.get_status(),
            storage=msgspec.structs.replace(
                self._retention.status,
                skipped_ok_images=self._archiver.skipped_ok_count,
                skipped_reject_images=self._archiver.skipped_reject_count,
            ),
        )

    def _open_pipelines(self, stack: ExitStack, data_dir: Path, resources: Mapping[str, PipelineResources]) -> None:
        config = self._config
        self._journal = stack.enter_context(closing(JournalWriter(data_dir, config.retention.max_gb * 1e9)))
        self._retention = stack.enter_context(closing(RetentionManager(config, data_dir, self._journal)))
        self.pipelines: list[CameraPipeline] = []
        for name, camera_config in config.cameras.items():
            archive_recipe(resources[name].inspector.recipe, data_dir)
            if flat_field := resources[name].flat_field:
                archive_flat_field(flat_field, data_dir)
            pipeline = CameraPipeline(name, camera_config, resources[name], self._journal)
            self.pipelines.append(stack.enter_context(closing(pipeline)))
        self._recordings = RecordingManager(config, self.pipelines, self._retention.file_store)
        self._retention.get_recording_rate = self._recordings.compute_write_rate
        stack.callback(self._recordings.stop_recording)
        part_cameras = list_part_cameras({name: camera.unit for name, camera in config.cameras.items()})
        self._part_pipelines = [pipeline for pipeline in self.pipelines if pipeline.name in part_cameras]
        self._archiver = ImageArchiver(
            data_dir,
            self._journal.id,
            self._retention.get_archive_limits,
            lambda: any(pipeline.needs_all_cpu for pipeline in self.pipelines),
        )
        stack.callback(self._archiver.close)
        for pipeline in self._part_pipelines:
            pipeline.gate.archive_has_capacity = self._archiver.has_capacity

    def _create_commit_loop(self) -> CommitLoop:
        return CommitLoop(
            self._config,
            self.pipelines,
            self._journal,
            self._publisher,
            self._archiver,
            self._recordings,
            self._notifier,
            self._run_periodic_tasks,
        )

    def _start_servers(self, stack: ExitStack, data_dir: Path, sockets: DaemonSockets) -> None:
        """Start one server thread per request socket. A thread that reads the journal has its own connection."""
        command_journal = stack.enter_context(closing(JournalReader(data_dir)))
        query_journal = stack.enter_context(closing(JournalReader(data_dir)))
        self._commands = CommandHandler(
            self.pipelines, self._changeovers, self._recordings, self.get_status, command_journal
        )
        self._query_server = RequestServer(sockets.queries, QueryRequest, partial(handle_query, query_journal))
        stack.enter_context(closing(self._query_server))
        stack.enter_context(closing(RequestServer(sockets.commands, ControlRequest, self._commands.handle_command)))
        stack.enter_context(closing(RequestServer(sockets.parts, PartRequest, self._announce_part)))

    def _announce_part(self, request: PartRequest) -> bytes:
        if not self._part_pipelines:
            raise InputError("a web has no parts to announce; use mode `area`")
        matchers = [pipeline.gate.part_ids for pipeline in self._part_pipelines if not pipeline.has_ended]
        announce_part(normalize_name(request.id), matchers)
        return b""

    def _get_camera_metrics(self) -> dict[str, CameraMetrics]:
        return {pipeline.name: pipeline.get_metrics() for pipeline in self.pipelines}

    def _report_status(self) -> Status:
        """Send a one-line status to systemd, and return the full status for the heartbeat."""
        status = self.get_status()
        descriptions = [
            f"{name}: {', '.join([camera.state, *camera.alarms])} ({camera.product})"
            for name, camera in status.cameras.items()
        ]
        self._notifier.set_status("; ".join(descriptions))
        return status

    def _close_finished_lot(self) -> None:
        """Close the open lot, unless the daemon was stopped or a source had no frame."""
        if any(pipeline.gate.is_stopped or pipeline.gate.no_frame_reason for pipeline in self.pipelines):
            return
        with ThreadPoolExecutor(1) as executor:
            request = executor.submit(self._changeovers.change_lot, None, {})
            while not request.done():
                self._commit_loop.commit_results()
            request.result()

    def _run_periodic_tasks(self) -> None:
        if not self._has_notified_ready and any(pipeline.is_inspecting for pipeline in self.pipelines):
            self._has_notified_ready = True
            self._notifier.send_message(READY)
        progress_times_s = [pipeline.last_progress_s for pipeline in self.pipelines if not pipeline.has_ended]
        self._notifier.feed_watchdog(min(progress_times_s or [time.monotonic()]))
        self._retention.delete_expired_rows()
        if self._is_reload_requested:
            self._is_reload_requested = False
            threading.Thread(target=self._commands.reload_recipes, name="reload", daemon=True).start()

    def _drain_subscribers(self) -> None:
        """Keep sending heartbeats while subscribers are still catching up, for at most `MAX_DRAIN_S`."""
        started_s = time.monotonic()
        self._publisher.poll_subscriptions()
        while self._publisher.had_subscribers:
            idle_deadline_s = max(started_s, self._query_server.last_request_s) + DRAIN_IDLE_TIMEOUT_S
            if time.monotonic() >= min(idle_deadline_s, started_s + MAX_DRAIN_S):
                break
            self._publisher.send_heartbeat()
            time.sleep(DRAIN_POLL_INTERVAL_S)
            self._publisher.poll_subscriptions()


def _sum_counters(counters: Iterable[InspectionCounters]) -> InspectionCounters:
    values_by_field = zip(*map(msgspec.structs.astuple, counters), strict=True)
    return InspectionCounters(*map(sum, values_by_field))
