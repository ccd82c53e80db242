"""One camera's pipeline: frame gate, task router, inspection threads and result processor."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from flawline.acquisition.camera import interrupt_blocked_read, set_bit_depth
from flawline.acquisition.hardware.camera import HardwareCamera
from flawline.acquisition.odometer import Odometer
from flawline.common.clock import compute_elapsed_time, read_clocks
from flawline.common.errors import InputError
from flawline.common.ordered_map import OrderedMap
from flawline.core.frames import AlarmSignal, FrameLoss, StreamItem, StreamSignal
from flawline.daemon.config import CameraConfig
from flawline.daemon.monitoring.load import BusyTime, LoadMeter
from flawline.daemon.monitoring.metrics import CameraMetrics
from flawline.daemon.monitoring.preview import PreviewBand, PreviewBuffer
from flawline.daemon.pipeline.alarms import RESUMED_MESSAGE
from flawline.daemon.pipeline.camera_state import CameraState
from flawline.daemon.pipeline.emitter import CommitBatch
from flawline.daemon.pipeline.frame_gate import READ_TIMEOUT_S, FrameGate
from flawline.daemon.pipeline.lots import get_continued_lot_name
from flawline.daemon.pipeline.resources import PipelineResources
from flawline.daemon.pipeline.result_processor import CLUSTERING_STAGE, REPORTING_STAGE, ResultProcessor
from flawline.daemon.pipeline.router import IDLE_TASK_INTERVAL_S, PipelineTask, TaskRouter
from flawline.daemon.pipeline.signals import Changeover, PendingAction, RestoreSignal
from flawline.daemon.pipeline.step_builder import StepBuilder
from flawline.daemon.pipeline.tasks import CompletedTask, compute_batch_fraction, run_tasks
from flawline.daemon.pipeline.transaction import ChangePoint, ChangePointFilter, CommitBarrier
from flawline.inspection.bands import NO_OPEN_REGIONS, Band, StreamGap
from flawline.journal.writer import JournalWriter
from flawline.protocol.events import WARNING_ALARMS, CameraStatus, RunState
from flawline.recipe.settings import RecipeSettings
from flawline.recording.steps import Step

MAX_PENDING_WEIGHT = 4096
"""The inspection threads pause while the results that wait for the journal weigh this much. A defect weighs 1."""
STALL_TIMEOUT_S = 10.0
LOAD_INTERVAL_S = 1.0
HIGH_LOAD = 0.8
IDLE_CHECKPOINT_INTERVAL_S = 10.0
"""An idle camera's checkpoint is written this often, so that a restart does not take idle time for an outage."""


class PendingCommit(msgspec.Struct, frozen=True):
    """What takes effect once the results that one `collect_results` added to a batch are in the journal."""

    status: CameraStatus
    requests: list[Future[None]]


class CameraPipeline:
    """For each batch, the daemon's main thread calls `fetch_results` on all pipelines and then `collect_results`.

    It calls `confirm_commit` once the batch is in the journal, and may have collected the next batch by then.
    A pipeline whose source has ended still processes signals.
    """

    def __init__(self, name: str, config: CameraConfig, resources: PipelineResources, journal: JournalWriter) -> None:
        self.name = name
        self.config = config
        self.camera = resources.camera
        self.hardware = self.camera if isinstance(self.camera, HardwareCamera) else None
        self.state = CameraState(name, config, resources.inspector, journal)
        self.state.checkpoint.recipe_override = resources.recipe_override
        self.state.checkpoint.has_source_ended = False
        self.initial_lot_name = get_continued_lot_name(self.state.lot_statistics, config.unit)

        flat_field = resources.flat_field
        detects_frozen_frames = bool(self.hardware) and not config.allow_identical_frames
        self.gate = FrameGate(self.camera, self._compute_frame_limit(), config.parts, flat_field, detects_frozen_frames)
        self.router = TaskRouter(resources.inspector, config, self.state.checkpoint.position, self._create_odometer())
        self._workers: OrderedMap[PipelineTask, CompletedTask] | None = None
        self._processor = ResultProcessor(self.state, config, journal, flat_field.archive_name if flat_field else None)
        self._step_builder = StepBuilder(self.state)
        self.preview = PreviewBuffer(config.scan_mode)

        self.has_ended = False
        self.is_inspecting = False
        self.last_progress_s = time.monotonic()
        """When the last task completed, on the monotonic clock."""
        self._last_batch_s = math.inf
        self._lag_s = 0.0
        self._short_task_s = 0.0
        self._load_meter = LoadMeter(thread_count=1)
        self._completed_tasks: list[CompletedTask] = []
        self._barrier: CommitBarrier | None = None
        self._applied_requests: list[Future[None]] = []
        self._committed_status = self._build_status()

    @property
    def busy_time(self) -> BusyTime:
        stage_seconds = self._processor.stopwatch.seconds
        main_thread_s = stage_seconds.get(CLUSTERING_STAGE, 0) + stage_seconds.get(REPORTING_STAGE, 0)
        return BusyTime(total_s=sum(stage_seconds.values()), serial_s=self._short_task_s + main_thread_s)

    @property
    def has_pending_work(self) -> bool:
        """Whether the source, a signal or a result that waits for other cameras can still change the journal."""
        return not self.has_ended or bool(self.gate.signals or self._completed_tasks)

    @property
    def needs_all_cpu(self) -> bool:
        """Whether other work would slow this camera: its source runs at full speed, or its load is high."""
        return not self.has_ended and (self.camera.supports_backpressure or self._load_meter.load > HIGH_LOAD)

    def start(self, thread_count: int, result_ready: threading.Event) -> None:
        """Start the inspection threads. They set `result_ready` whenever a task completes."""
        self.last_progress_s = time.monotonic()
        self._load_meter = LoadMeter(thread_count)
        tasks = self.router.iter_tasks(self._iter_items())
        self._workers = OrderedMap(
            run_tasks,
            tasks,
            thread_count,
            MAX_PENDING_WEIGHT,
            result_ready,
            compute_batch_fraction,
            attrgetter("weight"),
        )

    def submit_signal(self, signal: StreamSignal) -> None:
        """Insert `signal` into the stream before the next frame. Safe from any thread."""
        self.gate.signals.append(signal)

    def submit_change(self, barrier: CommitBarrier) -> None:
        """Insert this camera's signal of `barrier` into the stream. The previous change must have been committed."""
        self._barrier = barrier
        self.submit_signal(barrier.signals[self.name])

    def set_recipe_bits(self, settings: RecipeSettings) -> None:
        """Read 16-bit files at the recipe's bit depth, unless the config has one. Call it on the reading thread."""
        set_bit_depth(self.camera, self.config.bits or settings.bits)

    def fetch_results(self) -> None:
        """Take the completed tasks from the inspection threads, unless earlier ones wait at the barrier."""
        if self._completed_tasks:
            return
        self._completed_tasks = [completed for completed in self._take_completed_tasks() if completed.task.payload]
        if self._barrier and self._find_change_index(self._barrier) is not None:
            self._barrier.missing_cameras.remove(self.name)

    def collect_results(self, batch: CommitBatch, steps: list[Step]) -> PendingCommit | None:
        """Add the fetched tasks to `batch`, and to `steps` if they are recorded. Return None if nothing changed."""
        completed_tasks = self._release_tasks()
        is_checkpoint_due = self.last_progress_s - self._last_batch_s >= IDLE_CHECKPOINT_INTERVAL_S
        if not (completed_tasks or is_checkpoint_due):
            return None
        self._last_batch_s = self.last_progress_s
        self._processor.begin_batch(batch)
        for _, group in groupby(completed_tasks, lambda completed: completed.result is None):
            self._process_tasks(list(group), batch, steps)
        self._processor.end_batch()
        pending_commit = PendingCommit(self._build_status(), self._applied_requests)
        self._applied_requests = []
        return pending_commit

    def confirm_commit(self, pending_commit: PendingCommit) -> None:
        """Show the collected results in `get_status`, and complete the requests that waited for the journal."""
        self._committed_status = pending_commit.status
        for request in pending_commit.requests:
            request.set_result(None)

    def get_status(self) -> CameraStatus:
        """Return the status as of the last commit, with the current run state and load. Safe from any thread."""
        status = self._committed_status
        idle_s = time.monotonic() - self.last_progress_s
        run_state = self._get_run_state(idle_s) or status.state
        lag_s = max(self._lag_s, idle_s - IDLE_TASK_INTERVAL_S - READ_TIMEOUT_S)
        return replace(
            status,
            state=run_state,
            ready=run_state == "running" and WARNING_ALARMS.issuperset(status.alarms),
            frames_per_s=self._load_meter.frames_per_s,
            load=self._load_meter.load,
            behind_ms=round(1000 * lag_s),
        )

    def get_metrics(self) -> CameraMetrics:
        """Return a copy of the counts that the status lacks. Safe from any thread."""
        queue_depths = {"inspection": self._workers.depth if self._workers else 0}
        if self.hardware:
            queue_depths["camera"] = self.hardware.queued_frame_count
        return CameraMetrics(
            gap_counts_by_cause=dict(self._processor.emitter.gap_counts),
            defect_counts_by_label=dict(self._processor.defect_counts_by_label),
            stage_seconds=dict(self._processor.stopwatch.seconds),
            queue_depths=queue_depths,
        )

    def stop(self) -> None:
        """Read no more frames, even if a read is blocked. Safe from any thread and from a signal handler."""
        self.gate.is_stopped = True
        interrupt_blocked_read(self.camera)

    def close(self) -> None:
        self.stop()
        if self._workers:
            self._workers.close()
        self.state.close()

    def _compute_frame_limit(self) -> int | None:
        limits = (self.config.frames, self.hardware.frame_limit if self.hardware else None)
        return min(filter(None, limits), default=None)

    def _create_odometer(self) -> Odometer:
        checkpoint = self.state.checkpoint
        odometer = Odometer(
            self.config.scan_mode.select(area=None, line=self.config.calibration),
            checkpoint.position_sample,
            self.config.scan_mode.get_step(checkpoint.position),
            self.camera.supports_backpressure,
        )
        if self.state.lot_statistics.unit == self.config.unit:  # the lot's start is newer if no frame followed it
            lot_start_count = self.state.lot_statistics.start.unmeasured_outage_count
            odometer.unmeasured_outage_count = max(odometer.unmeasured_outage_count, lot_start_count)
        if checkpoint.outage_start:
            odometer.begin_outage(compute_elapsed_time(checkpoint.outage_start, read_clocks()))
        return odometer

    def _iter_items(self) -> Iterator[StreamItem | None]:
        """Yield the downtime since the last run, the end of the alarms that a restart clears, and then the stream."""
        stored_alarms = self.state.checkpoint.alarms
        if last_run_at := self.state.checkpoint.updated_at:
            detail = f"the daemon was down; it was last known to run at {last_run_at.isoformat()}"
            yield FrameLoss(count=None, cause="down", detail=detail)
        cleared_alarms = ("paused",) if self.hardware else ("paused", "camera")  # a real camera clears its own
        for alarm_type in cleared_alarms:
            if alarm_type in stored_alarms:
                yield AlarmSignal(kind=alarm_type, active=False, message=RESUMED_MESSAGE)
        yield from ChangePointFilter(self.gate, self.hardware)

    def _find_change_index(self, barrier: CommitBarrier) -> int | None:
        payloads = (completed.task.payload for completed in self._completed_tasks)
        return next((index for index, payload in enumerate(payloads) if barrier.is_change(self.name, payload)), None)

    def _release_tasks(self) -> list[CompletedTask]:
        """Remove and return the fetched tasks: all of them, or those before a change that other cameras still lack."""
        tasks = self._completed_tasks
        barrier = self._barrier
        if barrier and barrier.missing_cameras and (index := self._find_change_index(barrier)) is not None:
            self._completed_tasks = tasks[index:]
            return tasks[:index]
        if barrier and not barrier.missing_cameras:
            self._barrier = None
        self._completed_tasks = []
        return tasks

    def _take_completed_tasks(self) -> list[CompletedTask]:
        completed_tasks: list[CompletedTask] = []
        if self.has_ended:
            completed_tasks = self._run_remaining_signals()
        elif self._workers:
            try:
                completed_tasks = self._workers.take_results()
            except EOFError:
                self._record_end()
        if completed_tasks:
            self.last_progress_s = time.monotonic()
            arrived_s = completed_tasks[-1].task.arrived_s
            self._lag_s = self.last_progress_s - arrived_s if arrived_s else 0.0
        if self.last_progress_s - self._load_meter.updated_s >= LOAD_INTERVAL_S:
            counters = self._processor.counters
            self._load_meter.update_rates(counters.frames + counters.lost_frames, self.busy_time)
        return completed_tasks

    def _record_end(self) -> None:
        self.has_ended = True
        self.state.checkpoint.has_source_ended = not self.gate.is_stopped
        if self.state.checkpoint.has_source_ended and self.state.lot_statistics.name:
            self._last_batch_s = -math.inf  # commit the checkpoint, so that the lot can be closed without a daemon

    def _run_remaining_signals(self) -> list[CompletedTask]:
        completed_tasks: list[CompletedTask] = []
        while self.gate.signals:
            signal = self.gate.signals.popleft()
            if isinstance(signal, ChangePoint):
                signal.reached.set_result(None)
            else:
                completed_tasks += run_tasks(self.router.create_tasks(signal))
        return completed_tasks

    def _process_tasks(self, completed_tasks: list[CompletedTask], batch: CommitBatch, steps: list[Step]) -> None:
        """Process consecutive tasks that are all bands, or of which none is."""
        self._processor.prepare_bands([completed.result for completed in completed_tasks if completed.result])
        for completed in completed_tasks:
            self._step_builder.begin_task(completed.task)
            first_event_index = len(batch.entries.events)
            self._process_task(completed)
            if step := self._step_builder.end_task(completed.task, batch.entries.events[first_event_index:]):
                steps.append(step)

    def _process_task(self, completed: CompletedTask) -> None:
        frame_index = completed.task.position.frame
        match payload := completed.task.payload:
            case Band():
                self._process_band(payload, completed)
                return
            case StreamGap():
                self._processor.process_gap(payload)
            case AlarmSignal():
                if payload.kind == "camera" and not payload.active:
                    self.is_inspecting = True  # a triggered camera is ready before its first frame
                self._processor.process_alarm(payload, frame_index)
            case Changeover():
                self._processor.apply_changeover(payload, frame_index)
                self._applied_requests.append(payload.committed)
            case PendingAction():
                self._apply_action(payload, frame_index)
            case RestoreSignal():
                self._processor.apply_restore(payload)
        self._processor.lots.write_new_events()

    def _process_band(self, band: Band, completed: CompletedTask) -> None:
        result = completed.result
        assert result
        self.is_inspecting = True
        if completed.stopwatch:
            self._processor.stopwatch.add_durations(completed.stopwatch)
            if completed.is_short:
                self._short_task_s += sum(completed.stopwatch.seconds.values())
        image = band.pixels[band.rows.start - band.top : band.rows.stop - band.top]
        open_runs = (band.open_regions_out.result() if band.open_regions_out else NO_OPEN_REGIONS).runs
        severities = self._processor.process_band(result, image, has_open_regions=bool(len(open_runs)))
        first_open_row = int(open_runs[0, 0]) if len(open_runs) else band.rows.stop
        self.preview.add_band(PreviewBand(image, result, severities, first_open_row))

    def _apply_action(self, pending: PendingAction, frame_index: int) -> None:
        try:
            self._processor.apply_action(pending.action, frame_index)
        except InputError as error:
            pending.committed.set_exception(error)
        else:
            self._processor.emitter.batch.entries.state |= pending.journal_state
            self._applied_requests.append(pending.committed)

    def _build_status(self) -> CameraStatus:
        recipe = self.state.recipe
        return CameraStatus(
            ready=False,
            state="running" if self.is_inspecting else "starting",
            recipe=recipe.hash,
            product=recipe.settings.product,
            alarms=self.state.checkpoint.alarms,
            counters=replace(self._processor.counters),
            taught=recipe.settings.is_taught,
            lot=self.state.lot_statistics.name,
            summary=self._processor.lots.compute_summary(),
            notices=self.state.list_active_alarms(),
            frame=self.state.checkpoint.position.frame,
            row=self._processor.next_row,
        )

    def _get_run_state(self, idle_s: float) -> RunState | None:
        """Return the state that overrides `starting` and `running`, if there is one."""
        if self.gate.is_journal_failed:
            return "journal_failed"
        if self.gate.is_stopped or self.has_ended:
            return "stopped"
        if idle_s > STALL_TIMEOUT_S:
            return "stalled"
        return "paused" if self.gate.is_paused else None
