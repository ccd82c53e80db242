"""Turns one camera's inspection results, gaps and signals into numbered events, in stream order."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from flawline.core.frames import (
    AlarmAcknowledgement,
    AlarmSignal,
    ClusterNaming,
    Image,
    LabelCorrection,
    LotChange,
    MissedDefect,
    OperatorAction,
    PositionSample,
)
from flawline.daemon.config import CameraConfig
from flawline.daemon.pipeline.alarms import (
    AlarmChange,
    convert_latch_change,
    find_image_alarm_changes,
    find_new_cluster_alarm_changes,
)
from flawline.daemon.pipeline.assessment import assess_band, assess_gap
from flawline.daemon.pipeline.band_events import (
    build_band_outcome,
    emit_band_events,
    emit_cluster_reports,
    sample_suppressed_regions,
)
from flawline.daemon.pipeline.camera_state import CameraState
from flawline.daemon.pipeline.cluster_assignment import ClusterPredictor, cluster_band, rename_cluster
from flawline.daemon.pipeline.emitter import CommitBatch, EventEmitter
from flawline.daemon.pipeline.lots import LotTracker, get_continued_lot_name
from flawline.daemon.pipeline.mode_policy import create_mode_policy
from flawline.daemon.pipeline.signals import Changeover, RestoreSignal
from flawline.inspection.bands import StreamGap
from flawline.inspection.result import InspectionResult
from flawline.inspection.stopwatch import Stopwatch
from flawline.journal.writer import JournalWriter
from flawline.protocol.events import CorrectionEvent, InspectionCounters, MissEvent, RecipeEvent, Severity

CLUSTERING_STAGE = "clustering"
REPORTING_STAGE = "reporting"
"""The stage metric's label for all other work of the processor: alarms, rules, lots and encoding."""

log = logging.getLogger(__name__)


class ResultProcessor:
    """Call `begin_batch`, then one method per task in stream order, then `end_batch`.

    Call `prepare_bands` before each sequence of consecutive `process_band` calls.
    """

    def __init__(
        self, state: CameraState, config: CameraConfig, journal: JournalWriter, flat_field_name: str | None = None
    ) -> None:
        self._state = state
        self._config = config
        self._scan_mode = config.scan_mode
        self._policy = create_mode_policy(config)
        self.emitter = EventEmitter(state.camera, state.recipe.hash, state.checkpoint)
        stored_record = journal.read_lot_record(state.lot_statistics.id)
        self.lots = LotTracker(state, self.emitter, self._policy, config, flat_field_name, stored_record)
        self.stopwatch = Stopwatch()
        self.counters = InspectionCounters()
        self.defect_counts_by_label: Counter[str] = Counter()
        self.next_row = state.checkpoint.position.row
        """The first stream row that is neither inspected nor reported as a gap."""
        self._uninspected_end_frame = 0
        self._predictor = ClusterPredictor(state.clusterer, [])

    def begin_batch(self, batch: CommitBatch) -> None:
        """Direct events to `batch`. The first call also reports what changed in the config since the last run."""
        self.stopwatch.restart()
        self.emitter.begin_batch(batch)
        frame_index = self._state.checkpoint.position.frame
        statistics = self._state.lot_statistics
        if statistics.unit != self._config.unit:  # a lot cannot continue in another unit
            statistics.loss_cause = None
            name = get_continued_lot_name(statistics, self._config.unit)
            self._change_lot(LotChange(name, PositionSample()), frame_index)
        self._report_recipe(frame_index)

    def end_batch(self) -> None:
        """Add the lot rows and the changed state to the batch, so that they are committed with its events."""
        self.lots.flush_rows()
        self.emitter.batch.entries.state |= self._state.take_journal_updates()
        self.stopwatch.record_stage(REPORTING_STAGE)

    def prepare_bands(self, results: Sequence[InspectionResult]) -> None:
        """Compute the feature vectors of all `results` at once."""
        self.stopwatch.record_stage(REPORTING_STAGE)
        defects = [defect for result in results for defect in result.defects]
        self._predictor = ClusterPredictor(self._state.clusterer, defects)
        self.stopwatch.record_stage(CLUSTERING_STAGE)

    def process_band(self, result: InspectionResult, image: Image, has_open_regions: bool) -> Sequence[Severity]:
        """Pass the `result` of `image` through the stages, and return the severity of each defect."""
        state = self._state
        emitter = self.emitter
        policy = self._policy
        first_frame = result.frame_infos[0]
        row_offset = self._scan_mode.to_stream_row(0, first_frame.rows)

        alarm_changes = find_new_cluster_alarm_changes(state.cluster_state, state.checkpoint.alarms)
        alarm_changes += find_image_alarm_changes(result, state.checkpoint.alarms)
        assessment = assess_band(state.quality_monitor, self._scan_mode, policy, result)
        self.stopwatch.record_stage(REPORTING_STAGE)

        clustering = cluster_band(self._predictor, result, row_offset, emitter.next_seq + len(alarm_changes))
        self.stopwatch.record_stage(CLUSTERING_STAGE)

        emitter.emit_alarms(alarm_changes, first_frame.frame_index, first_frame.arrived_s)
        events = emit_band_events(emitter, policy, result, assessment, clustering)
        if result.suppressed_regions:
            frame_index = result.frame_infos[-1].frame_index
            sample_suppressed_regions(emitter, result.suppressed_regions, frame_index, self.counters.turned_down)

        is_good = not (result.cause or result.defects or has_open_regions)
        self.lots.write_band(result, assessment, events, image if is_good else None)
        if events.part:
            is_taught = self._state.recipe.settings.is_taught
            outcome = build_band_outcome(emitter, result, image, assessment, clustering, events, is_taught)
            emitter.batch.part_outcomes.append(outcome)

        self._count_band(result)
        state.checkpoint.position = result.next_position
        state.checkpoint.position_sample = result.frame_infos[-1].position_sample
        self.next_row = row_offset + result.rows.stop
        return assessment.severities

    def process_gap(self, gap: StreamGap) -> None:
        loss = gap.loss
        checkpoint = self._state.checkpoint
        statistics = self._state.lot_statistics
        position_sample = checkpoint.position_sample or statistics.start
        end_position = position_sample.compute_position(self._scan_mode.get_step(gap.next_position))

        span = assess_gap(statistics, gap, end_position)
        gap_event = self._policy.emit_gap_events(self.emitter, gap, span)
        self.lots.write_loss(loss, span, gap_event)

        self.counters.lost_frames += loss.count or 0
        if loss.count != 0:  # with a count of 0 the stream only waited, and its open regions continue
            checkpoint.position = gap.next_position
            self.next_row = gap.next_position.row
        if loss.cause == "unreadable":
            log.warning("%s", loss.detail)

    def process_alarm(self, alarm: AlarmSignal, frame_index: int) -> None:
        change = AlarmChange(alarm_type=alarm.kind, is_active=alarm.active, message=alarm.message)
        self.emitter.set_alarm(change, frame_index, time.monotonic())

    def apply_action(self, action: OperatorAction, frame_index: int) -> None:
        """Apply an operator's action. Raise `InputError`, with nothing changed, if it is invalid."""
        now_s = time.monotonic()
        emitter = self.emitter
        match action:
            case ClusterNaming():
                report = rename_cluster(self._state.clusterer, action)
                emit_cluster_reports(emitter, [report], frame_index, now_s)
                changes = find_new_cluster_alarm_changes(self._state.cluster_state, self._state.checkpoint.alarms)
                emitter.emit_alarms(changes, frame_index, now_s)
            case LabelCorrection():
                emitter.emit_event(
                    CorrectionEvent, now_s, frame=frame_index, defect=action.defect_seq, label=action.label
                )
            case MissedDefect():
                emitter.emit_event(MissEvent, now_s, frame=action.frame, box=action.box, label=action.label)
            case AlarmAcknowledgement():
                transitions = self._state.quality_monitor.acknowledge_alarms(action.kind)
                changes = [convert_latch_change(alarm_type, condition) for alarm_type, condition in transitions]
                emitter.emit_alarms(changes, frame_index, now_s)
            case LotChange():
                self._change_lot(action, frame_index)

    def apply_changeover(self, changeover: Changeover, frame_index: int) -> None:
        lot_change = changeover.lot_change
        if lot_change:
            self.lots.close_lot(lot_change.position_sample or PositionSample(), frame_index)
        self._state.change_recipe(changeover.inspector)
        self._state.checkpoint.recipe_override = changeover.recipe_override
        self.lots.record_setup()
        self._report_recipe(frame_index)
        if lot_change and lot_change.name:
            self.lots.open_lot(lot_change.name, frame_index)

    def apply_restore(self, restore: RestoreSignal) -> None:
        self._state.restore_snapshot(restore.inspector, restore.snapshot)
        self._report_recipe(restore.snapshot.position.frame)
        self.lots.adopt_restored_lot()

    def _count_band(self, result: InspectionResult) -> None:
        counters = self.counters
        counters.frames += result.next_position.frame - self._state.checkpoint.position.frame
        counters.defects += len(result.defects)
        counters.turned_down += len(result.suppressed_regions)
        for defect in result.defects:
            self.defect_counts_by_label[defect.label or ""] += 1
        if result.cause:  # consecutive bands can share a frame, which must count once
            first_new_frame = max(result.frame_infos[0].frame_index, self._uninspected_end_frame)
            self._uninspected_end_frame = result.frame_infos[-1].frame_index + 1
            counters.uninspected_frames += self._uninspected_end_frame - first_new_frame

    def _change_lot(self, lot_change: LotChange, frame_index: int) -> None:
        self.lots.close_lot(lot_change.position_sample or PositionSample(), frame_index)
        if lot_change.name:
            self.lots.open_lot(lot_change.name, frame_index)

    def _report_recipe(self, frame_index: int) -> None:
        """Label later events with the current recipe, and emit a `recipe` event if it differs from the last one."""
        recipe = self._state.recipe
        previous_hash = self._state.checkpoint.recipe_hash
        self._state.checkpoint.recipe_hash = recipe.hash
        self.emitter.recipe_hash = recipe.hash
        if previous_hash not in (None, recipe.hash):
            product = recipe.settings.product
            self.emitter.emit_event(
                RecipeEvent, time.monotonic(), frame=frame_index, product=product, previous=previous_hash
            )
            log.info("%s, frame %d: the recipe is now %s (%s)", self._state.camera, frame_index, recipe.hash, product)
