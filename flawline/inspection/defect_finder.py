"""The stages that turn a band into defects: detection, joining across bands, measurement and classification."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from flawline.classifier.model import Classifier
from flawline.core.frames import Image, StreamPosition
from flawline.core.regions import Defect, Region, Runs
from flawline.inspection.bands import (
    NO_OPEN_REGIONS,
    Band,
    OpenRegions,
    find_frame_info,
)
from flawline.inspection.detector import Detection, Detector
from flawline.inspection.margins import compute_classifier_margin, compute_detector_margin
from flawline.inspection.measurement import describe_band_regions
from flawline.inspection.normality.result import ABNORMAL_STRENGTH, Normality
from flawline.inspection.parts.location import PartLocation
from flawline.inspection.product_roi import ProductRoi, find_lane_number
from flawline.inspection.result import DefectContext, InspectionResult
from flawline.inspection.stopwatch import Stopwatch
from flawline.inspection.zones import ZoneMasks
from flawline.protocol.events import UNKNOWN
from flawline.recipe.settings import RecipeSettings
from flawline.segmentation.edges import locate_left_edge
from flawline.segmentation.graph import SENSITIVITY_STEP
from flawline.segmentation.joining import join_regions
from flawline.segmentation.runs import NO_RUNS, build_regions, clip_runs, label_runs

if TYPE_CHECKING:
    from flawline.inspection.normality.checker import NormalityChecker

MAX_RUNS_PER_REGION = 50
EDGE_RUNS_PER_LANE = 4
"""The runs in each row that a detector may produce at the edges of a lane."""
MIN_ABNORMAL_SCORE = 1.0
"""A band with an abnormal region scores at least as high as a defect that the classifier is certain of."""
_SKIPPED_DETECTION = Detection(runs=None)


class CheckedBand(NamedTuple):
    """A band with the outcome of the stages before detection."""

    band: Band
    result: InspectionResult
    normality: Normality


class _JoinedBand(msgspec.Struct, frozen=True):
    """A band with the regions that end in it. They lie in the consecutive `bands`, of which it is the last."""

    checked: CheckedBand
    detection: Detection
    bands: tuple[Band, ...]
    regions: list[Region]
    open_runs: Runs
    is_complete: bool
    """False if the detection was skipped or had too many regions."""
    next_position: StreamPosition


class DefectFinder:
    """Finds the defects of a recipe that has a detector. Like `Inspector`, it is thread-safe."""

    def __init__(
        self,
        settings: RecipeSettings,
        detector: Detector,
        classifier: Classifier | None,
        normality: NormalityChecker | None,
    ) -> None:
        self._settings = settings
        self._detector = detector
        self._classifier = classifier
        self._normality = normality
        self._has_strengths = settings.has_strengths
        self._min_strength = _compute_min_strength(settings)
        self._zone_masks = ZoneMasks(settings.zones, settings.part)

    def find_defects(self, checked_bands: Sequence[CheckedBand], stopwatch: Stopwatch) -> list[InspectionResult]:
        """Return the result of each of the consecutive `checked_bands`, with the defects that end in that band."""
        detections = [self._detect_band(*checked) for checked in checked_bands]
        stopwatch.record_stage("segmentation")
        if previous_regions := checked_bands[0].band.open_regions_in:
            previous_regions.result()
            stopwatch.restart()  # the wait for the previous band belongs to no stage
        joined_bands = list(map(self._join_band, checked_bands, detections, strict=True))
        candidates_by_band = [self._describe_candidates(joined) for joined in joined_bands]
        stopwatch.record_stage("regions")
        return list(map(self._build_result, joined_bands, candidates_by_band, strict=True))

    def _compute_max_region_count(self, band: Band) -> int:
        megapixels = len(band.rows) * band.image.shape[1] / 2**20
        return round(self._settings.limits.max_regions * max(1, megapixels))

    def _detect_band(self, band: Band, result: InspectionResult, normality: Normality) -> Detection:
        if result.cause and not normality.allows_detection:
            return _SKIPPED_DETECTION
        detection = self._detect_regions(band, result.roi, result.part)
        if self._normality and normality.runs is not None and detection.runs is not None:
            return detection._replace(runs=self._add_abnormal_runs(band, result, detection.runs, normality.runs))
        return detection

    def _join_band(self, checked: CheckedBand, detection: Detection) -> _JoinedBand:
        band = checked.band
        incoming = band.open_regions_in.result() if band.open_regions_in else NO_OPEN_REGIONS
        regions, open_runs, is_complete = self._join_regions(band, incoming.runs, detection.runs)
        bands = (*incoming.bands, band)
        next_position = _publish_open_regions(open_runs, bands)
        return _JoinedBand(checked, detection, bands, regions, open_runs, is_complete, next_position)

    def _describe_candidates(self, joined: _JoinedBand) -> list[Defect]:
        """Return the detector's regions with their features and crops."""
        if not (regions := [region for region in joined.regions if region.strength < ABNORMAL_STRENGTH]):
            return []
        assert self._settings.segmentation
        trim_halos = self._settings.segmentation.trim_halos
        columns = joined.checked.result.roi.columns
        return describe_band_regions(regions, joined.bands, columns, trim_halos, self._settings.outlines)

    def _build_result(self, joined: _JoinedBand, candidates: list[Defect]) -> InspectionResult:
        """Classify `candidates`, add the abnormal regions and the part's shape defects, and determine the cause."""
        band, result, normality = joined.checked
        bands = joined.bands
        detection = joined.detection
        roi = result.roi
        cause = result.cause
        defects, suppressed_regions, score = self._classify_regions(candidates)
        score += detection.score
        if self._normality:
            defects, suppressed_regions = self._normality.keep_abnormal_regions(
                defects, suppressed_regions, normality, bands
            )
            if abnormal := [
                replace(region, strength=0.0) for region in joined.regions if region.strength >= ABNORMAL_STRENGTH
            ]:
                defects += self._describe_labelled_regions(abnormal, UNKNOWN, bands, roi.columns)
                score = max(score, MIN_ABNORMAL_SCORE)
        if result.part and result.part.regions:
            shape_defects = self._describe_shape_defects(band, result.part, defects)
            defects += shape_defects
            score += len(shape_defects)
        if normality.fallback_cause and not cause:
            cause = normality.find_unexplained_cause(defects, joined.open_runs, len(band.rows) * len(roi.columns))
        if not cause and not joined.is_complete:
            cause = "flood"
        if not cause and roi.lost_lanes:
            cause = "lane"
        return replace(
            result,
            next_position=joined.next_position,
            cause=cause,
            defects=defects,
            contexts=self._locate_defects(defects, bands, roi, result.part),
            suppressed_regions=suppressed_regions,
            label=max(defects, key=lambda defect: defect.confidence or 0).label if defects else None,
            score=score,
            peak_margin=detection.peak_margin,
        )

    def _detect_regions(self, band: Band, roi: ProductRoi, part: PartLocation | None) -> Detection:
        """Run the detector, and keep the runs that are inside the lanes and outside the ignored zones."""
        max_region_count = self._compute_max_region_count(band)
        max_run_count = max_region_count * MAX_RUNS_PER_REGION + EDGE_RUNS_PER_LANE * len(roi.lanes) * len(band.rows)
        detection = self._detector.detect_regions(band, roi.columns, max_run_count)
        runs = detection.runs
        if runs is None or not len(runs) or not (masks := self._list_masks(band, roi, part)):
            return detection
        for mask in masks:
            runs = clip_runs(runs, mask)
        return detection._replace(runs=runs)

    def _list_masks(self, band: Band, roi: ProductRoi, part: PartLocation | None) -> list[Image]:
        """Return the masks that are zero outside the lanes and inside the ignored zones."""
        zone_mask = self._zone_masks.get_inspection_mask(band.scan_mode.get_zone_mask_shape(band.image), part)
        return [mask for mask in (roi.render_lane_mask(), zone_mask) if mask is not None]

    def _add_abnormal_runs(self, band: Band, result: InspectionResult, runs: Runs, abnormal_runs: Runs) -> Runs:
        """Return the detector's `runs`, united with the abnormal regions that no other stage will report."""
        assert self._normality
        assert self._settings.segmentation
        min_area = self._settings.segmentation.min_area
        reported_regions = [
            region
            for region in build_regions(*label_runs(runs))
            if region.area >= min_area and region.strength >= self._min_strength
        ]
        for regions in result.part.regions.values() if result.part else ():
            reported_regions += regions
        masks = self._list_masks(band, result.roi, result.part)
        return self._normality.merge_runs(band, runs, abnormal_runs, masks, reported_regions)

    def _join_regions(self, band: Band, incoming_runs: Runs, runs: Runs | None) -> tuple[list[Region], Runs, bool]:
        """Return the regions that end in `band`, the runs that stay open, and whether `runs` could be used.

        If `runs` is None or forms too many regions, the regions that were open before the band are still returned.
        """
        settings = self._settings.segmentation
        assert settings
        min_area = settings.min_area
        joined = None
        if runs is not None:
            end_row = band.rows.stop if band.open_regions_out else None
            max_region_count = self._compute_max_region_count(band)
            joined = join_regions(incoming_runs, runs, end_row, min_area, settings.max_length, max_region_count)
        is_complete = joined is not None
        if joined is None:
            joined = join_regions(incoming_runs, NO_RUNS, None, min_area, settings.max_length, len(incoming_runs))
            assert joined
        regions, open_runs = joined
        return [region for region in regions if region.strength >= self._min_strength], open_runs, is_complete

    def _classify_regions(self, candidates: list[Defect]) -> tuple[list[Defect], list[Defect], float]:
        """Return the defects, the suppressed regions and the score: a defect probability, or the total area."""
        if self._has_strengths:
            sensitivity = self._settings.effective_sensitivity
            candidates = [
                replace(candidate, margin=compute_detector_margin(candidate.region, sensitivity))
                for candidate in candidates
            ]
        if not self._classifier:
            return candidates, [], sum(candidate.features.area for candidate in candidates if candidate.features)
        predictions = self._classifier.classify_crops(
            [candidate.crop for candidate in candidates], [candidate.region.strength for candidate in candidates]
        )
        defects: list[Defect] = []
        suppressed_regions: list[Defect] = []
        for candidate, prediction in zip(candidates, predictions, strict=True):
            classified = replace(
                candidate,
                label=prediction.label,
                confidence=prediction.confidence,
                embedding=prediction.embedding,
                margin=min(candidate.margin, compute_classifier_margin(prediction, self._classifier.settings)),
            )
            if prediction.is_harmless:
                suppressed_regions.append(classified)
            else:
                defects.append(classified)
        score = max((prediction.defect_probability for prediction in predictions), default=0.0)
        return defects, suppressed_regions, score

    def _describe_shape_defects(self, band: Band, part: PartLocation, detected: Sequence[Defect]) -> list[Defect]:
        """Return the part's missing and extra material, except what is in ignored zones or is among `detected`."""
        zone_mask = self._zone_masks.get_inspection_mask(band.scan_mode.get_zone_mask_shape(band.image), part)
        defects = []
        for label, regions in part.select_new_regions(band.image.shape, zone_mask, detected).items():
            defects += self._describe_labelled_regions(regions, label, [band], range(band.image.shape[1]))
        return defects

    def _describe_labelled_regions(
        self, regions: Sequence[Region], label: str, bands: Sequence[Band], columns: range
    ) -> list[Defect]:
        """Return `regions` as defects with this `label`. The classifier only adds their embeddings."""
        defects = [replace(defect, label=label) for defect in describe_band_regions(regions, bands, columns)]
        if not self._classifier or not defects:
            return defects
        predictions = self._classifier.classify_crops(
            [defect.crop for defect in defects], [defect.region.strength for defect in defects]
        )
        return [
            replace(defect, embedding=prediction.embedding)
            for defect, prediction in zip(defects, predictions, strict=True)
        ]

    def _locate_defects(
        self, defects: Sequence[Defect], bands: Sequence[Band], roi: ProductRoi, part: PartLocation | None
    ) -> list[DefectContext]:
        settings = self._settings
        first_frame = bands[0].frame_infos[0]
        has_one_frame = first_frame is bands[-1].frame_infos[-1]
        if has_one_frame and not (settings.edges or settings.lanes or settings.zones or part):
            return [DefectContext(first_frame=first_frame, last_frame=first_frame)] * len(defects)
        return [self._locate_region(defect.region, bands, roi, part) for defect in defects]

    def _locate_region(
        self, region: Region, bands: Sequence[Band], roi: ProductRoi, part: PartLocation | None
    ) -> DefectContext:
        _, y, _, height = region.box
        edges = self._settings.edges
        edge_px = None
        if edges and roi.columns.start:
            middle_row = y + height // 2
            band = next(band for band in bands if middle_row < band.rows.stop)
            edge_px = locate_left_edge(band.image, middle_row - band.top, roi.columns.start - edges.margin_px)
        last_band = bands[-1]
        return DefectContext(
            first_frame=find_frame_info(y, bands),
            last_frame=find_frame_info(y + height - 1, bands),
            edge_px=edge_px,
            lane=find_lane_number(region, self._settings),
            zones=self._zone_masks.find_zone_names(
                region, last_band.scan_mode.get_zone_mask_shape(last_band.image), part
            ),
            part_box=part.compute_part_box(region) if part else None,
        )


def _compute_min_strength(settings: RecipeSettings) -> float:
    """Return the strength below which a region is discarded, at the recipe's sensitivity."""
    if not settings.segmentation or settings.segmentation.min_strength <= -1:
        return -math.inf
    return settings.segmentation.min_strength - SENSITIVITY_STEP * settings.effective_sensitivity


def _publish_open_regions(open_runs: Runs, bands: Sequence[Band]) -> StreamPosition:
    """Pass the regions that are open after the last of `bands` to its successor, and return the position there."""
    band = bands[-1]
    if not band.open_regions_out:
        return band.next_position
    open_regions = OpenRegions.from_runs(open_runs, bands)
    band.open_regions_out.set_result(open_regions)
    if not open_regions.bands:
        return band.next_position
    first_open_frame = find_frame_info(int(open_runs[0, 0]), open_regions.bands)
    return replace(band.next_position, first_unreported_frame=first_open_frame.frame_index)
