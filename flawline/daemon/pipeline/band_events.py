"""The emission stage: turns the values of the earlier stages into events, in stream order."""

from collections.abc import Iterable, Sequence

import msgspec

from flawline.core.frames import Image
from flawline.core.regions import Defect
from flawline.daemon.pipeline.assessment import BandAssessment
from flawline.daemon.pipeline.cluster_assignment import BandClustering, ClusterReport
from flawline.daemon.pipeline.emitter import EncodedEvent, EventEmitter, encode_json
from flawline.daemon.pipeline.mode_policy import ModePolicy
from flawline.daemon.pipeline.part_outcome import PartOutcome
from flawline.inspection.result import InspectionResult
from flawline.journal.crops import encode_crop
from flawline.journal.image_archive import ArchivedPart
from flawline.protocol.events import SEVERITIES, ClusterEvent, DefectEvent

SUPPRESSED_SAMPLE_INTERVAL = 16

type EncodedCrop = tuple[int, int, bytes]
"""A defect's `seq`, followed by the result of `encode_crop`."""


class BandEvents(msgspec.Struct, frozen=True):
    """The events of a band that its lot also stores. `defects` and `crops` have one item per defect."""

    defects: list[EncodedEvent]
    crops: list[EncodedCrop]
    part: EncodedEvent | None


def emit_band_events(
    emitter: EventEmitter,
    policy: ModePolicy,
    result: InspectionResult,
    assessment: BandAssessment,
    clustering: BandClustering,
) -> BandEvents:
    """Emit the band's defects and cluster changes, then its part or gap, then its latching alarms."""
    last_frame = result.frame_infos[-1]
    defect_events = _emit_defects(emitter, result, assessment, clustering) if result.defects else []
    crops = [
        (seq, *encode_crop(defect.crop)) for (seq, _, _), defect in zip(defect_events, result.defects, strict=True)
    ]
    emitter.batch.entries.crops += crops
    emit_cluster_reports(emitter, clustering.reports, last_frame.frame_index, last_frame.arrived_s)
    part_event = policy.emit_band_outcome(emitter, result, assessment.verdict, assessment.span)
    emitter.emit_alarms(assessment.alarm_changes, last_frame.frame_index, last_frame.arrived_s)
    return BandEvents(defects=defect_events, crops=crops, part=part_event)


def build_band_outcome(
    emitter: EventEmitter,
    result: InspectionResult,
    image: Image,
    assessment: BandAssessment,
    clustering: BandClustering,
    events: BandEvents,
    is_taught: bool,
) -> PartOutcome:
    """Return the outcome of an area-mode band whose `events` have been emitted."""
    assert events.part
    (frame,) = result.frame_infos
    part = ArchivedPart(
        seq=events.part[0],
        camera=emitter.camera,
        recipe=emitter.recipe_hash,
        frame=frame.frame_index,
        part_id=frame.part_id,
        verdict=assessment.verdict,
        cause=result.cause,
        score=result.part_score,
        time_s=frame.arrived_s + emitter.batch.clock_offset_s,
    )
    if not result.defects:
        return PartOutcome(part, emitter.lot_name, image=image, is_taught=is_taught)
    severities = assessment.severities
    worst_index = severities.index(next(severity for severity in reversed(SEVERITIES) if severity in severities))
    return PartOutcome(
        part,
        emitter.lot_name,
        image=image,
        is_taught=is_taught,
        defects=result.defects,
        severities=severities,
        worst_defect_seq=events.defects[worst_index][0],
        worst_label=result.defects[worst_index].label or clustering.cluster_names[worst_index],
    )


def emit_cluster_reports(
    emitter: EventEmitter, reports: Iterable[ClusterReport], frame_index: int, timestamp_s: float
) -> None:
    """Emit a `cluster` event for each report, followed by its alarms."""
    for report in reports:
        emitter.emit_event(
            ClusterEvent,
            timestamp_s,
            clusters=[cluster.id for cluster in report.clusters],
            kinds=report.clusters,
            silhouette=report.silhouette,
            **msgspec.structs.asdict(report.change),
        )
        emitter.emit_alarms(report.alarm_changes, frame_index, timestamp_s)


def sample_suppressed_regions(
    emitter: EventEmitter, regions: Sequence[Defect], frame_index: int, previous_count: int
) -> None:
    """Store every `SUPPRESSED_SAMPLE_INTERVAL`th region of the run. `previous_count` regions came before `regions`."""
    first_index = -previous_count % SUPPRESSED_SAMPLE_INTERVAL
    for suppressed in regions[first_index::SUPPRESSED_SAMPLE_INTERVAL]:
        description = {
            "camera": emitter.camera,
            "recipe": emitter.recipe_hash,
            "frame": frame_index,
            "box": suppressed.region.box,
            "label": suppressed.label,
            "confidence": suppressed.confidence,
            "strength": suppressed.region.strength,
        }
        row = (encode_json(description), *encode_crop(suppressed.crop))
        emitter.batch.entries.suppressed_regions.append(row)


def _emit_defects(
    emitter: EventEmitter, result: InspectionResult, assessment: BandAssessment, clustering: BandClustering
) -> list[EncodedEvent]:
    events = []
    arrival_times_s = emitter.batch.arrival_times_s
    for index, (rule_input, context) in enumerate(zip(assessment.rule_inputs, result.contexts, strict=True)):
        defect = rule_input.defect
        frame = context.last_frame
        event = emitter.emit_event(
            DefectEvent,
            frame.arrived_s,
            frame=frame.frame_index,
            box=defect.region.box,
            features=defect.features,
            cluster=clustering.cluster_ids[index],
            cluster_name=clustering.cluster_names[index],
            label=defect.label,
            confidence=defect.confidence,
            strength=defect.region.strength if defect.features else None,
            severity=assessment.severities[index],
            place=rule_input.position,
            lane=context.lane,
            zone=context.zones[0] if context.zones else None,
            part_id=frame.part_id,
            part_box=context.part_box,
        )
        events.append(event)
        arrival_times_s.append(frame.arrived_s)
        if index in clustering.reports_by_defect:
            emit_cluster_reports(emitter, clustering.reports_by_defect[index], frame.frame_index, frame.arrived_s)
    return events
