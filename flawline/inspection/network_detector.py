"""The detector that runs a recipe's segmentation networks, optionally screened by its operator graph."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from flawline.core.regions import Runs
from flawline.inspection.bands import Band
from flawline.inspection.detector import Detection
from flawline.inspection.distance_regions import add_corroborated_regions, add_distance_regions
from flawline.segmentation.graph import SENSITIVITY_STEP, Graph
from flawline.segmentation.network_branch import CELL_PX, WINDOW_MARGIN_CELLS, FloatImage, NetworkBranch
from flawline.segmentation.runs import NO_RUNS, find_runs

LOGITS_PER_STEP = 0.5
"""One step of `sensitivity` lowers each branch's threshold by this much."""
MIN_HYSTERESIS = 1.0
"""A region extends to where the logit falls to half the threshold, and by at least this much."""
MAX_CORROBORATED_THRESHOLD = 0.5
"""Within a region of a distance branch, the other branches' thresholds are at most this logit."""
SCREENED_FRACTION = 0.15
"""The typical fraction of an image that a screen passes, for the cost estimate."""
MAX_SCREEN_RUNS = 20_000
"""If the screen finds more runs than this, the networks see the whole band."""
_NO_STRENGTH = np.iinfo(np.int16).min


class NetworkDetector:
    """A `Detector` that reports the union of its branches' regions."""

    uses_neural_network = True

    def __init__(self, branches: Sequence[NetworkBranch], screen: Graph | None, sensitivity: float) -> None:
        self._branches = branches
        self._screen = screen
        self._threshold_shift = -LOGITS_PER_STEP * sensitivity
        self.context_px = max(branch.settings.context_px * branch.settings.downscale for branch in branches)
        self.cost_ms_per_mpx = sum(branch.settings.cost_ms_per_mpx for branch in branches)
        if screen:
            self.context_px = max(self.context_px, screen.receptive_radius + CELL_PX * WINDOW_MARGIN_CELLS)
            self.cost_ms_per_mpx = screen.cost + SCREENED_FRACTION * self.cost_ms_per_mpx

    def detect_regions(self, band: Band, columns: range, max_run_count: int) -> Detection:
        """Return the runs of the regions, and the band's highest margin in sensitivity steps.

        A region's peak may lie in the band's context rows, so that a defect is not cut at a band's border.
        """
        logit_maps = self._compute_logit_maps(band, columns)
        margin = max(
            (float(logits.max()) - self._get_threshold(branch)) / LOGITS_PER_STEP
            for branch, logits in zip(self._branches, logit_maps, strict=True)
        )
        if margin <= 0:
            return Detection(NO_RUNS, score=margin, peak_margin=margin)
        top, left, logit_maps = self._crop_to_regions(logit_maps)
        strengths = self._render_strengths(logit_maps, (len(band.image) - top, len(columns) - left))
        mask = (strengths > _NO_STRENGTH).view(np.uint8)
        start_row = max(band.image_rows.start - top, 0)
        stop_row = min(band.image_rows.stop - top, len(mask))
        runs = find_runs(mask, 0, start_row, stop_row, 0, mask.shape[1], max_run_count + 1)
        if len(runs) > max_run_count:
            return Detection(None, score=margin, peak_margin=margin)
        runs[:, 3] = strengths[runs[:, 0], runs[:, 1]]
        runs += (band.top + top, columns.start + left, columns.start + left, 0)
        return Detection(runs, score=margin, peak_margin=margin)

    def compute_margins(self, band: Band, columns: range) -> FloatImage:
        """Return the margin of each pixel of `band.image` within `columns`, in sensitivity steps."""
        margin_maps = []
        for branch, logits in zip(self._branches, self._compute_logit_maps(band, columns), strict=True):
            margins = _upsample_logits((logits - self._get_threshold(branch)) / LOGITS_PER_STEP, branch)
            margin_maps.append(margins[: len(band.image), : len(columns)])
        return np.maximum.reduce(margin_maps)

    def _get_threshold(self, branch: NetworkBranch) -> float:
        return branch.settings.threshold + self._threshold_shift

    def _compute_logit_maps(self, band: Band, columns: range) -> list[FloatImage]:
        screen_runs = self._run_screen(band, columns)
        logit_maps = []
        for branch in self._branches:
            image = band.image if branch.settings.channels == 1 else band.pixels
            product = image[:, columns.start : columns.stop]
            logit_maps.append(branch.compute_logits(product, screen_runs))
        return logit_maps

    def _run_screen(self, band: Band, columns: range) -> Runs | None:
        """Return the runs that the screen passes, relative to `columns`, or None to pass everything."""
        if not self._screen:
            return None
        margin_px = CELL_PX * WINDOW_MARGIN_CELLS
        rows = range(max(band.image_rows.start - margin_px, 0), min(band.image_rows.stop + margin_px, len(band.image)))
        image = band.pixels if self._screen.uses_colour else band.image
        runs = self._screen.compute_runs(image, rows, columns, MAX_SCREEN_RUNS)
        return None if runs is None else runs - np.array([0, columns.start, columns.start, 0])

    def _crop_to_regions(self, logit_maps: Sequence[FloatImage]) -> tuple[int, int, list[FloatImage]]:
        """Return the top and left of a rectangle around all possible regions, in pixels, and the maps within it."""
        corners: list[NDArray[np.int64]] = []
        for branch, logits in zip(self._branches, logit_maps, strict=True):
            boundary = _compute_boundary(min(self._get_threshold(branch), MAX_CORROBORATED_THRESHOLD))
            x, y, width, height = cv2.boundingRect((logits > boundary).view(np.uint8))
            if width:
                corners.extend(branch.stride_px * np.array([(y, x), (y + height, x + width)]))
        strides = [branch.stride_px for branch in self._branches]
        grid_px = max(strides)
        top, left = (np.maximum(np.min(corners, 0) // grid_px - 1, 0) * grid_px).tolist()
        bottom, right = ((np.max(corners, 0) // grid_px + 2) * grid_px).tolist()
        cropped_maps = [
            logits[top // stride : bottom // stride, left // stride : right // stride]
            for stride, logits in zip(strides, logit_maps, strict=True)
        ]
        return top, left, cropped_maps

    def _render_strengths(self, logit_maps: Sequence[FloatImage], max_shape: tuple[int, int]) -> NDArray[np.int16]:
        """Return the strength of the region at each pixel, or `_NO_STRENGTH`."""
        pairs = list(zip(self._branches, logit_maps, strict=True))
        shape = np.minimum(np.multiply(logit_maps[0].shape, self._branches[0].stride_px), max_shape).tolist()
        segmentation_pairs = [pair for pair in pairs if not pair[0].settings.measures_distance]
        strengths = self._render_branches(shape, segmentation_pairs)
        for branch, logits in pairs:
            if branch.settings.measures_distance and logits.max() > self._get_threshold(branch):
                distance_strengths = self._render_branches(shape, [(branch, logits)])
                weak_strengths = self._render_branches(shape, segmentation_pairs, MAX_CORROBORATED_THRESHOLD)
                add_corroborated_regions(strengths, weak_strengths, distance_strengths, _NO_STRENGTH)
                blur_side = branch.settings.context_px * branch.settings.downscale
                add_distance_regions(strengths, distance_strengths, _NO_STRENGTH, blur_side**2)
        return strengths

    def _render_branches(
        self, shape: Sequence[int], pairs: Sequence[tuple[NetworkBranch, FloatImage]], max_threshold: float = math.inf
    ) -> NDArray[np.int16]:
        """Return the strengths of the branches' regions, with their thresholds limited to `max_threshold`."""
        strengths = np.full(shape, _NO_STRENGTH, np.int16)
        for branch, logits in pairs:
            self._paint_strengths(strengths, branch, logits, min(self._get_threshold(branch), max_threshold))
        return strengths

    def _paint_strengths(
        self, strengths: NDArray[np.int16], branch: NetworkBranch, logits: FloatImage, threshold: float
    ) -> None:
        """Raise `strengths` within each region of `branch` to that region's strength, in hundredths."""
        boundary = _compute_boundary(threshold)
        _, labels, boxes, _ = cv2.connectedComponentsWithStats((logits > boundary).view(np.uint8))
        stride_px = branch.stride_px
        for label in np.unique(labels[logits > threshold]):
            x, y, width, height, _ = boxes[label]
            top = max(y - 1, 0)
            left = max(x - 1, 0)
            window = np.s_[top : y + height + 1, left : x + width + 1]
            # A constant just below the boundary keeps interpolation from erasing a region of a single cell.
            region_logits = np.where(labels[window] == label, logits[window], np.float32(boundary - MIN_HYSTERESIS))
            steps = (region_logits.max() - branch.settings.threshold) / LOGITS_PER_STEP
            is_inside = _upsample_logits(region_logits, branch) > boundary
            target = strengths[top * stride_px :, left * stride_px :][: len(is_inside), : is_inside.shape[1]]
            strength = round(100 * SENSITIVITY_STEP * float(steps))
            np.maximum(target, strength, out=target, where=is_inside[: len(target), : target.shape[1]])


def _compute_boundary(threshold: float) -> float:
    """Return the logit down to which a region extends."""
    return min(threshold / 2, threshold - MIN_HYSTERESIS)


def _upsample_logits(logits: FloatImage, branch: NetworkBranch) -> FloatImage:
    return cv2.resize(logits, None, fx=branch.stride_px, fy=branch.stride_px, interpolation=cv2.INTER_LINEAR)
