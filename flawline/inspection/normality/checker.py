"""Applying a recipe's `[normality]` table to a band."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from flawline.core.frames import Image
from flawline.core.regions import Defect, Runs
from flawline.inspection.bands import Band
from flawline.inspection.image_quality import compute_image_statistics, compute_uniformity
from flawline.inspection.normality.features import (
    BRIGHTNESS,
    Features,
    compute_frame_distances,
    compute_median_brightness,
    compute_tile_features,
    get_median_sharpness,
    remove_exposure,
    sort_features,
)
from flawline.inspection.normality.merging import keep_overlapping_regions, merge_runs
from flawline.inspection.normality.result import Normality
from flawline.inspection.normality.tiles import TileMatcher, select_components
from flawline.inspection.normality.web import (
    BackgroundColumns,
    add_edge_margins,
    find_missing_columns,
    list_background_columns,
)
from flawline.inspection.normality.windows import compute_window_roughness, compute_window_structure
from flawline.inspection.product_roi import ProductRoi
from flawline.recipe.normality import parse_vectors
from flawline.recipe.settings import RecipeSettings
from flawline.segmentation.runs import find_runs

LOCAL_CAUSES = frozenset({"dark", "bright", "saturated", "absent", "blurred"})
"""The image-quality causes that one large defect can produce."""
MIN_DEFECT_FRACTION = 0.05
MAX_DEFECT_FRACTION = 0.7
"""A fraction of abnormal tiles in this range explains an unusual distribution as a defect of the right product."""
SHADOW_SLICE_COUNT = 4
MIN_STRIP_ROW_FRACTION = 0.5
"""A strip that has moved the tracked edge spans most rows, unlike lint beside the web."""
MAX_RESCALING = 1.5
MAX_ASPECT_ERROR = 0.05

type _Outline = tuple[range, Image | int]
"""A range of columns, and a mask that broadcasts to them."""


class NormalityChecker:
    """Compares bands with the good product. It is thread-safe, and keeps no state between bands."""

    merge_runs = staticmethod(merge_runs)

    def __init__(self, settings: RecipeSettings) -> None:
        assert settings.normality
        normality = self._normality = settings.normality
        self._drops_colour = settings.uses_colour and not normality.uses_colour
        self._settings = settings
        self._limits = settings.limits
        self._edges = settings.edges
        self._web = normality.web if settings.edges else None
        self._tiles = TileMatcher(normality.tiles, normality.tile_px, normality.tolerance)
        self._background = None
        if self._web and self._web.background:
            self._background = TileMatcher(self._web.background, normality.tile_px, normality.tolerance)
        self._lower_bounds = np.array(parse_vectors(normality.frames.lower_bounds), np.float32)
        self._upper_bounds = np.array(parse_vectors(normality.frames.upper_bounds), np.float32)
        self._min_roughness = self._compute_window_limits(normality.windows.min_roughness, normality.windows.thresholds)
        self._min_structure = None
        if structure := normality.structure:
            self._min_structure = self._compute_window_limits(structure.min_structure, structure.thresholds)

    def check_band(self, band: Band, roi: ProductRoi, quality_cause: str | None) -> Normality:
        """Return the abnormal regions of `band`, or why it cannot be inspected.

        `quality_cause` is the result of the image-quality checks. If a large defect may have produced it, it becomes
        the `fallback_cause`.
        """
        if cause := self._find_geometry_cause(band, roi, quality_cause):
            return Normality(cause=cause, allows_detection=not quality_cause and self._is_rescaled_frame(band))
        tile_px = self._normality.tile_px
        if (quality_cause and quality_cause not in LOCAL_CAUSES) or min(len(band.image), len(roi.columns)) < tile_px:
            return Normality(cause=quality_cause)
        if self._drops_colour:  # `train` has given a grey recipe a colour classifier
            band = replace(band, colour_image=None)
        features = compute_tile_features(band.image, band.colour_image, roi.columns, tile_px)
        sorted_features = sort_features(features)
        if quality_cause and not self._is_local_fault(band, roi, sorted_features):
            return Normality(cause=quality_cause)
        return self._compare_tiles(band, roi, features, sorted_features, quality_cause)

    def keep_abnormal_regions(
        self, defects: list[Defect], suppressed_regions: list[Defect], normality: Normality, bands: Sequence[Band]
    ) -> tuple[list[Defect], list[Defect]]:
        """Return the detector's defects and suppressed regions, with those on an abnormal region made unsuppressible.

        They end in the last of the consecutive `bands`, whose result is `normality`.
        """
        results = [normality]
        for band in bands[:-1]:  # checked again, because a band passes only its open runs to the next one
            if any(suppressed.region.box[1] < band.rows.stop for suppressed in suppressed_regions):
                results.append(self.check_band(band, ProductRoi.from_image(band.image, self._settings), None))
        if abnormal_runs := [result.runs for result in results if result.runs is not None]:
            return keep_overlapping_regions(defects, suppressed_regions, np.concatenate(abnormal_runs))
        return defects, suppressed_regions

    def _compare_tiles(
        self, band: Band, roi: ProductRoi, features: Features, sorted_features: Features, quality_cause: str | None
    ) -> Normality:
        reference = remove_exposure(features[BRIGHTNESS], sorted_features, self._normality.reference_quantile)
        tiles = self._tiles.find_abnormal_tiles(features)
        abnormal_fraction = 0.0 if tiles is None else float(tiles.mean())
        has_outlier = False
        is_mostly_outside = abnormal_fraction >= MAX_DEFECT_FRACTION and not roi.lanes
        if is_comparable := self._is_comparable_to_frames(band, roi):
            has_outlier, is_mostly_outside = self._compare_distribution(sorted_features)
        if is_mostly_outside and not MIN_DEFECT_FRACTION < abnormal_fraction < MAX_DEFECT_FRACTION:
            return Normality(cause=quality_cause or "wrong_product")
        outlines = self._find_edge_outlines(band, roi, reference) if self._web else []
        if tiles is not None:
            outlines.append((roi.columns, self._tiles.compute_outline(band, roi.columns, reference, features, tiles)))
        if outlines:
            return Normality(fallback_cause=quality_cause, runs=_encode_outlines(band, outlines))
        if quality_cause:
            return Normality(fallback_cause=quality_cause)
        if is_comparable and self._has_featureless_window(features, reference):
            return Normality(fallback_cause="blurred")
        return Normality(fallback_cause="wrong_product" if has_outlier else None)

    def _compute_window_limits(self, minimums: Sequence[float], thresholds: Sequence[float]) -> NDArray[np.float64]:
        return np.array(minimums) - self._normality.tolerance * np.array(thresholds)

    def _has_featureless_window(self, features: Features, reference: float) -> bool:
        if (compute_window_roughness(features) < self._min_roughness).any():
            return True
        if self._min_structure is None:
            return False
        return bool((compute_window_structure(features, reference) < self._min_structure).any())

    def _find_geometry_cause(self, band: Band, roi: ProductRoi, quality_cause: str | None) -> str | None:
        """Return "frame_size", or a cause for a web that is partly out of view, or None."""
        height, width = band.image.shape
        min_width, max_width = self._normality.frame_width_px
        is_height_accepted = band.scan_mode.accepts_image_height(height, *self._normality.frame_height_px)
        if not (min_width <= width <= max_width and is_height_accepted):
            return "frame_size"
        if not self._edges:
            return None
        is_too_narrow = len(roi.columns) < self._edges.min_width * width
        if self._web and roi.lost_edges:
            is_too_narrow |= len(add_edge_margins(roi.columns, width, self._edges)) < self._web.min_width_px
        return (quality_cause or "no_web") if is_too_narrow else None

    def _is_rescaled_frame(self, band: Band) -> bool:
        """Return whether `band` has the taught aspect ratio, at a resolution at which the detector still works."""
        if band.scan_mode.is_line_scan or self._edges:
            return False
        height, width = band.image.shape
        taught_height, taught_width = (
            math.sqrt(math.prod(sizes)) for sizes in (self._normality.frame_height_px, self._normality.frame_width_px)
        )
        scale = width / taught_width
        aspect_error = abs(height / taught_height / scale - 1)
        return 1 / MAX_RESCALING <= scale <= MAX_RESCALING and aspect_error <= MAX_ASPECT_ERROR

    def _is_comparable_to_frames(self, band: Band, roi: ProductRoi) -> bool:
        """Return whether statistics over all of `band` should match those of a taught frame.

        A much shorter band may show only part of a pattern. With lanes, they depend on the lanes that are present.
        """
        return not roi.lanes and 2 * len(band.image) >= self._normality.frame_height_px[0]

    def _compare_distribution(self, sorted_features: Features) -> tuple[bool, bool]:
        """Return whether any quantile of the tiles is outside the taught bounds, and whether most are."""
        frames = self._normality.frames
        tolerance = self._normality.tolerance
        farthest, majority = compute_frame_distances(sorted_features, self._lower_bounds, self._upper_bounds)
        return farthest > tolerance * frames.threshold, majority > tolerance * frames.majority_threshold

    def _is_local_fault(self, band: Band, roi: ProductRoi, sorted_features: Features) -> bool:
        """Return whether most of the product has the taught exposure and focus, so that lamp and lens are working."""
        if get_median_sharpness(sorted_features) < self._normality.min_median_sharpness:
            return False
        if compute_image_statistics(band.image, roi.columns).is_noise and not self._limits.allow_noise:
            return False
        pixels = band.image[band.image_rows.start : band.image_rows.stop, roi.columns.start : roi.columns.stop]
        slice_rows = band.scan_mode.get_quality_slice_rows(len(pixels))
        minimum, maximum = self._normality.median_brightness
        for top in range(0, len(pixels), slice_rows):
            if not minimum <= compute_median_brightness(pixels[top : top + slice_rows]) <= maximum:
                return False
        return bool(roi.lanes) or not self._has_shadow(band.image, roi.columns)

    def _has_shadow(self, image: Image, columns: range) -> bool:
        """Return whether some columns are dark or featureless in all rows, as under a failed part of the lamp."""
        slices = [image, *np.array_split(image, SHADOW_SLICE_COUNT)]
        return all(
            uniformity.min_ratio < self._limits.min_presence
            and not 0 < self._limits.max_presence < uniformity.max_ratio
            for uniformity in (compute_uniformity(rows, columns) for rows in slices)
        )

    def _find_edge_outlines(self, band: Band, roi: ProductRoi, reference: float) -> list[_Outline]:
        """Return the strips that edge tracking has excluded although they are neither machine nor selvage."""
        assert self._web
        assert self._edges
        width = band.image.shape[1]
        web_columns = add_edge_margins(roi.columns, width, self._edges)
        outlines: list[_Outline] = []
        if len(web_columns) < self._web.min_width_px:
            outlines.append((find_missing_columns(web_columns, width, self._web), 1))
        if self._background:
            for side in list_background_columns(web_columns, width, self._normality.tile_px):
                outlines += self._find_background_outlines(band, side, reference)
        return outlines

    def _find_background_outlines(self, band: Band, side: BackgroundColumns, reference: float) -> list[_Outline]:
        """Return the abnormal strip that adjoins one edge of the web, if there is one."""
        matcher = self._background
        assert matcher
        tile_px = self._normality.tile_px

        def measure_columns(columns: range) -> Features:
            features = compute_tile_features(band.image, band.colour_image, columns, tile_px)
            features[BRIGHTNESS] -= reference
            return features

        near_tiles = matcher.find_abnormal_tiles(measure_columns(side.near_columns))
        if near_tiles is None or near_tiles.mean(0).max() < MIN_STRIP_ROW_FRACTION:
            return []
        features = measure_columns(side.all_columns)
        tiles = matcher.find_abnormal_tiles(features)
        seeds = np.zeros(features.shape[1:], bool)
        seeds[:, np.isin(side.all_columns[::tile_px], side.near_columns[::tile_px])] = near_tiles
        tiles = seeds if tiles is None else select_components(tiles | seeds, seeds)
        outline = matcher.compute_outline(band, side.all_columns, reference, features, tiles)
        inner_column = outline[:, -1:] if side.gap_columns.start == side.all_columns.stop else outline[:, :1]
        return [(side.all_columns, outline), (side.gap_columns, inner_column)]


def _encode_outlines(band: Band, outlines: list[_Outline]) -> Runs | None:
    """Return the runs of the union of `outlines` within `band.rows`, or None if they lie in its context rows."""
    mask = np.zeros_like(band.image)
    for columns, outline in outlines:
        mask[:, columns.start : columns.stop] |= outline
    runs = find_runs(mask, 0, band.image_rows.start, band.image_rows.stop, 0, mask.shape[1], mask.size)
    runs[:, 0] += band.top
    return runs if len(runs) else None
