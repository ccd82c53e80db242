"""The detail in a frame's large windows. A smooth product has smooth tiles, but no large window without detail."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from flawline.inspection.normality.features import (
    BRIGHTNESS,
    CLIPPING,
    CONTRAST,
    CONTRAST_FLOOR,
    FEATURE_WEIGHTS,
    ROUGHNESS_ACROSS,
    ROUGHNESS_ALONG,
    ROUGHNESS_FLOOR,
    Features,
)
from flawline.recipe.normality import WINDOW_DIVISORS

MAX_WINDOW_POSITIONS = 12
"""In each direction."""
ROUGHNESS_PER_NOISE = 1.95
"""The mean absolute second difference of white Gaussian noise with a standard deviation of 1."""
STRUCTURE_FLOOR = 0.1
NOISE_FLOOR = 1.5
"""In grey levels. With these floors, a flat tile has about the same structure with and without noise."""
CLIPPING_WEIGHT = 4
"""A saturated tile is flat but may be normal, so it counts as having structure."""


def compute_window_roughness(features: Features) -> NDArray[np.float64]:
    """Return the lowest roughness in each window, which falls where the view is blurred."""
    return _compute_window_minimums((features[ROUGHNESS_ACROSS] + features[ROUGHNESS_ALONG]) / 2)


def compute_window_structure(features: Features, reference: float) -> NDArray[np.float64]:
    """Return the lowest structure in each window: the contrast that noise does not explain, relative to the noise.

    It falls where the view is covered, even if the sensor's noise keeps the roughness normal. `reference` is the
    brightness that was subtracted from `features`.
    """
    log_levels = features[BRIGHTNESS] + np.float32(reference)
    log_roughness = np.minimum(features[ROUGHNESS_ACROSS], features[ROUGHNESS_ALONG])
    roughness = np.exp(log_roughness / FEATURE_WEIGHTS[ROUGHNESS_ACROSS] + log_levels) - ROUGHNESS_FLOOR
    deviations = np.exp(features[CONTRAST] / FEATURE_WEIGHTS[CONTRAST] + log_levels) - CONTRAST_FLOOR
    structure = np.sqrt(np.maximum(deviations**2 - (roughness / ROUGHNESS_PER_NOISE) ** 2, 0))
    log_ratios = np.log((structure + STRUCTURE_FLOOR) / (roughness + NOISE_FLOOR))
    return _compute_window_minimums(log_ratios + CLIPPING_WEIGHT * features[CLIPPING])


@njit("f8[::1](f4[:, ::1])", nogil=True, cache=True)
def _compute_window_minimums(values: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the lowest mean and the lowest maximum of the tiles' `values` over each shape in `WINDOW_DIVISORS`."""
    row_count, column_count = values.shape
    height = min(row_count, MAX_WINDOW_POSITIONS)
    width = min(column_count, MAX_WINDOW_POSITIONS)
    sums = np.zeros((height, width))
    counts = np.zeros((height, width))
    peaks = np.full((height, width), -np.inf)
    block_columns = np.arange(column_count) * width // column_count
    for y in range(row_count):
        block_row = y * height // row_count
        for x, block_column in enumerate(block_columns):
            sums[block_row, block_column] += values[y, x]
            counts[block_row, block_column] += 1
            peaks[block_row, block_column] = max(peaks[block_row, block_column], values[y, x])
    lowest = np.full((len(WINDOW_DIVISORS), 2), np.inf)
    for index, (height_divisor, width_divisor) in enumerate(WINDOW_DIVISORS):
        window_height = max(height // height_divisor, 1)
        window_width = max(width // width_divisor, 1)
        for top in range(height - window_height + 1):
            for left in range(width - window_width + 1):
                total = 0.0
                count = 0.0
                peak = -np.inf
                for y in range(top, top + window_height):
                    for x in range(left, left + window_width):
                        total += sums[y, x]
                        count += counts[y, x]
                        peak = max(peak, peaks[y, x])
                lowest[index, 0] = min(lowest[index, 0], total / count)
                lowest[index, 1] = min(lowest[index, 1], peak)
    return lowest.ravel()
