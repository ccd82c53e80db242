"""The inspection of one band. The daemon, replay, the offline commands and the Python API all use it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from flawline.classifier.model import MAX_BATCH_SIZE, Classifier
from flawline.common.errors import InputError
from flawline.common.settings import CPU_PROVIDER
from flawline.core.colour import is_colour, to_grey
from flawline.core.frames import Image, StreamPosition
from flawline.core.regions import Defect, Region
from flawline.core.scan_mode import AREA_SCAN, ScanMode
from flawline.inspection.bands import (
    NO_OPEN_REGIONS,
    AreaBandBuilder,
    Band,
    BandBuilder,
    LineBandBuilder,
)
from flawline.inspection.defect_finder import MIN_ABNORMAL_SCORE, CheckedBand, DefectFinder
from flawline.inspection.detector_factory import create_detector
from flawline.inspection.image_quality import check_band_quality
from flawline.inspection.margins import compute_classifier_margin
from flawline.inspection.network_detector import NetworkDetector
from flawline.inspection.normality.result import Normality
from flawline.inspection.product_roi import ProductRoi
from flawline.inspection.result import DefectContext, InspectionResult
from flawline.inspection.stopwatch import Stopwatch
from flawline.protocol.events import UNKNOWN
from flawline.recipe.compatibility import check_line_scan_support
from flawline.recipe.model import Recipe
from flawline.recipe.settings import RecipeSettings
from flawline.segmentation.crops import MAX_MARGIN_PX, make_thumbnail

if TYPE_CHECKING:
    from flawline.inspection.normality.checker import NormalityChecker
    from flawline.inspection.parts.locator import PartLocator

_UNCHECKED = Normality()


class Inspector:
    """Runs one recipe. Its models are loaded and warmed up on construction.

    Any number of threads may call `inspect_bands` at once, provided that they start the bands in stream order.
    """

    def __init__(self, recipe: Recipe, provider: str = CPU_PROVIDER) -> None:
        self.recipe = recipe
        self._settings = recipe.settings
        self._part_locator = _create_part_locator(recipe)
        self._normality = _create_normality_checker(recipe.settings)
        self.detector = create_detector(recipe, provider)
        """None if the recipe classifies whole frames."""
        self.classifier = _load_classifier(recipe, provider, max_batch_size=MAX_BATCH_SIZE if self.detector else 1)
        self._defect_finder = self.detector and DefectFinder(
            recipe.settings, self.detector, self.classifier, self._normality
        )
        self.embedding = self.classifier.embedding if self.classifier else None
        """The name and dimension of the defects' embedding, if they have one."""
        self.uses_neural_network = bool(self.classifier or (self.detector and self.detector.uses_neural_network))

    def create_band_builder(self, scan_mode: ScanMode, position: StreamPosition) -> BandBuilder:
        """Return a builder of bands with the context that this recipe needs, for a stream that starts at `position`."""
        return scan_mode.select(area=self._create_area_band_builder, line=self._create_line_band_builder)(position)

    def inspect_image(self, image: Image, scan_mode: ScanMode = AREA_SCAN) -> InspectionResult:
        """Inspect an 8-bit grey or RGB image as one part or, with a line `scan_mode`, as a web of any length.

        A colour recipe raises `InputError` for a grey image.
        """
        return self.inspect_band(replace(self._make_band(image), scan_mode=scan_mode))

    def compute_score_map(self, image: Image) -> NDArray[np.float32] | None:
        """Return each pixel's margin over the threshold in sensitivity steps, or None if there is no detector.

        Networks score every pixel of the product that their screen passes. A graph scores only its regions. Other
        pixels are −∞.
        """
        return self.compute_band_score_map(self._make_band(image))

    def compute_band_score_map(self, band: Band, result: InspectionResult | None = None) -> NDArray[np.float32] | None:
        """Return the score map of `band.rows`. A band of a stream needs the `result` of its inspection."""
        if not self.detector:
            return None
        rows = band.image_rows
        score_map = np.full((len(rows), band.image.shape[1]), -np.inf, np.float32)
        if isinstance(self.detector, NetworkDetector):
            if columns := ProductRoi.from_image(band.image, self._settings).columns:
                margins = self.detector.compute_margins(band, columns)
                score_map[:, columns.start : columns.stop] = margins[rows.start : rows.stop]
            return score_map
        result = result or self.inspect_band(band)
        for defect in (*result.suppressed_regions, *result.defects):
            for y, left, right, _ in defect.region.runs.tolist():
                if y in band.rows:
                    score_map[y - band.rows.start, left:right] = defect.margin
        return score_map

    def _create_area_band_builder(self, position: StreamPosition) -> BandBuilder:
        return AreaBandBuilder(position, self._settings.uses_colour)

    def _create_line_band_builder(self, position: StreamPosition) -> BandBuilder:
        check_line_scan_support(self._settings, self.recipe.origin)
        assert self.detector
        assert self._settings.segmentation
        context_rows = max(self.detector.context_px, MAX_MARGIN_PX)
        return LineBandBuilder(
            position, self._settings.segmentation.band_rows, context_rows, self._settings.uses_colour
        )

    def _make_band(self, image: Image) -> Band:
        if not self._settings.uses_colour:
            image = to_grey(image)
        elif not is_colour(image):
            raise InputError(
                f"{self.recipe.origin}: `input` is `colour`, but the image is grey; "
                "use colour images, or teach a recipe from grey ones"
            )
        return Band.from_image(image)

    def inspect_band(self, band: Band) -> InspectionResult:
        """Return the defects that end in `band`."""
        return self.inspect_bands([band], Stopwatch())[0]

    def inspect_bands(self, bands: Sequence[Band], stopwatch: Stopwatch) -> list[InspectionResult]:
        """Return the result of each of the consecutive `bands`. The time of each stage is added to `stopwatch`.

        Each stage runs on all bands before the next starts, which keeps its code in the CPU's caches. The results are
        the same as for single bands.
        """
        try:
            checked_bands = [self._check_band(band) for band in bands]
            stopwatch.record_stage("sight")
            if self._defect_finder:
                return self._defect_finder.find_defects(checked_bands, stopwatch)
            return [self._classify_frame(*checked) for checked in checked_bands]
        finally:
            stopwatch.record_stage("cnn")
            for band in bands:
                if band.open_regions_out and not band.open_regions_out.done():
                    band.open_regions_out.set_result(NO_OPEN_REGIONS)  # after an exception, unblock the next band

    def _check_band(self, band: Band) -> CheckedBand:
        """Run the stages before detection: image quality, the normality check and part location."""
        roi = ProductRoi.from_image(band.image, self._settings)
        statistics, cause = check_band_quality(band, roi, self._settings)
        normality = _UNCHECKED
        if self._normality:
            normality = self._normality.check_band(band, roi, cause)
            cause = normality.cause
        part = None
        if self._part_locator:
            part, cause = self._part_locator.locate_part(band.pixels, cause)
        result = InspectionResult(
            rows=band.rows,
            frame_infos=band.frame_infos,
            next_position=band.next_position,
            roi=roi,
            statistics=statistics,
            cause=cause,
            part=part,
        )
        return CheckedBand(band, result, normality)

    def _classify_frame(self, band: Band, result: InspectionResult, normality: Normality) -> InspectionResult:
        """Return `result` with the classification of the whole frame. A rejected frame is one defect."""
        assert self.classifier
        if result.cause:
            return result
        columns = result.roi.columns
        product_image = band.pixels[:, columns.start : columns.stop]
        crop = self.classifier.make_working_image(product_image)
        if crop is None:
            crop = make_thumbnail(product_image)
        (prediction,) = self.classifier.classify_crops([crop])
        if prediction.is_harmless and normality.runs is not None:
            prediction = prediction._replace(label=UNKNOWN, confidence=0.0, defect_probability=MIN_ABNORMAL_SCORE)
        margin = compute_classifier_margin(prediction, self.classifier.settings) if normality.runs is None else math.inf
        result = replace(
            result,
            defects=[],
            contexts=[],
            label=prediction.label,
            score=prediction.defect_probability,
            frame_margin=margin,
            probabilities=prediction.probabilities,
        )
        if prediction.is_harmless:
            return replace(result, cause=normality.fallback_cause) if normality.fallback_cause else result
        height = len(band.rows)
        runs = np.column_stack(np.broadcast_arrays(np.arange(height), columns.start, columns.stop, 0))
        defect = Defect(
            region=Region(box=(columns.start, 0, len(columns), height), runs=runs),
            features=None,
            crop=crop,
            label=prediction.label,
            confidence=prediction.confidence,
            embedding=prediction.embedding,
            margin=margin,
        )
        (frame_info,) = band.frame_infos
        context = DefectContext(first_frame=frame_info, last_frame=frame_info)
        return replace(result, defects=[defect], contexts=[context])


def _create_part_locator(recipe: Recipe) -> PartLocator | None:
    if not recipe.settings.part:
        return None
    from flawline.inspection.parts.locator import PartLocator  # other recipes need not load its kernels

    try:
        return PartLocator(recipe.settings.part)
    except ValueError as error:
        raise InputError(f"{recipe.origin}: [part]: {error}; teach the recipe again") from None


def _create_normality_checker(settings: RecipeSettings) -> NormalityChecker | None:
    if not settings.normality:
        return None
    from flawline.inspection.normality.checker import NormalityChecker  # other recipes need not load its kernels

    return NormalityChecker(settings)


def _load_classifier(recipe: Recipe, provider: str, max_batch_size: int) -> Classifier | None:
    settings = recipe.settings
    if not settings.classifier:
        return None
    try:
        sensitivity = settings.effective_sensitivity
        classifier = Classifier(recipe.model, settings.classifier, provider, sensitivity, max_batch_size)
        classifier.check_recipe_input(settings.input, recipe.origin)
    except ValueError as error:
        raise InputError(f"{recipe.origin}: the model: {error}; correct [classifier] or replace the file") from None
    return classifier
