"""The features of an image's tiles, and their distances to prototypes.

Features are logarithms of ratios, so a difference of 0.1 is about 10%, whatever the product.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from flawline.core.frames import Image
from flawline.recipe.normality import COLOUR_FEATURE_COUNT, FRAME_QUANTILES, GREY_FEATURE_COUNT

type Features = NDArray[np.float32]
"""The first axis is: brightness, roughness across and along, contrast, clipping, and in colour red and blue."""

BRIGHTNESS = 0
ROUGHNESS_ACROSS = 1
ROUGHNESS_ALONG = 2
CONTRAST = 3
CLIPPING = 4
ROW_STEP = 4
ROW_OFFSETS = (2, 3, 0, 1, 3, 2, 1, 0)
"""The sampled row within each group of `ROW_STEP` rows. A constant offset would alias with the period of a weave."""
LEVEL_FLOOR = 8.0
ROUGHNESS_FLOOR = 0.5
CONTRAST_FLOOR = 1.0
"""The floors are in grey levels. They keep the noise of a dark or flat tile from dominating a logarithm."""
SATURATION_RAMP = 15.0
PEAK_RAMP = 3.0
MAX_CLIPPING_RATIO = 2.7
"""The clipping feature separates a saturated tile, which may be normal, from any other tile without texture.

It rises over the last `SATURATION_RAMP` grey levels below 255, and over the last `PEAK_RAMP` below the image's highest
level, which is where a sensor clips if a gain below 1 follows it.
"""
FEATURE_WEIGHTS = np.array([1, 0.7, 0.7, 0.4, 1, 1, 1], np.float32)
"""Texture varies more than brightness and colour do on good product."""
_QUANTILES = np.array(FRAME_QUANTILES)
_NO_COLOUR = np.empty((0, 0), np.uint8)


def compute_tile_features(
    image: Image, colour_image: Image | None, columns: range, tile_px: int, row_step: int = ROW_STEP
) -> Features:
    """Return the features of each tile of `columns`, from one row in every `row_step`.

    The last tile in each direction is moved inwards, so that it is whole and overlaps its neighbour.
    """
    interleaved = _NO_COLOUR if colour_image is None else colour_image.reshape(len(image), -1)
    features = _measure_tiles(image, interleaved, columns.start, columns.stop, tile_px, row_step)
    np.log(features, out=features)
    features *= FEATURE_WEIGHTS[: len(features), None, None]
    return features


def sort_features(features: Features) -> Features:
    """Return a row for each feature, with its values over all tiles in ascending order."""
    return np.sort(features.reshape(len(features), -1))


def get_quantiles(sorted_features: Features, quantiles: NDArray[np.float64] | float) -> Features:
    """Return a vector for each of `quantiles`, from the result of `sort_features`."""
    return sorted_features.T[np.multiply(quantiles, sorted_features.shape[1] - 1).astype(np.intp)]


def get_median_sharpness(sorted_features: Features) -> float:
    """Return the median tile's horizontal roughness relative to its brightness."""
    return float(np.exp(get_quantiles(sorted_features, 0.5)[ROUGHNESS_ACROSS] / FEATURE_WEIGHTS[ROUGHNESS_ACROSS]))


def compute_median_brightness(image: Image) -> float:
    """Return the median grey level of a sample of the pixels."""
    return float(np.median(image[::3, ::7]))


@njit("f4(f4[:, ::1], f4[:, ::1], f8)", nogil=True, cache=True)
def remove_exposure(brightness: Features, sorted_features: Features, reference_quantile: float) -> float:
    """Subtract a quantile of the tiles' `brightness` from it and from `sorted_features` in place, and return it."""
    reference = sorted_features[BRIGHTNESS, int(reference_quantile * (sorted_features.shape[1] - 1))]
    brightness -= reference
    sorted_features[BRIGHTNESS] -= reference
    return float(reference)


def compute_distances(features: Features, prototypes: Features) -> NDArray[np.float32]:
    """Return the Euclidean distance from each tile to the nearest row of `prototypes`, in the shape of the tiles."""
    return _compute_distances(features.reshape(len(features), -1), prototypes).reshape(features.shape[1:])


@njit("f4(f4[:, ::1])", nogil=True, cache=True)
def compute_block_distance(distances: NDArray[np.float32]) -> float:
    """Return the highest distance that all tiles of some 2×2 block reach, or 0 if there is no such block."""
    highest = np.float32(0)
    for y in range(len(distances) - 1):
        for x in range(distances.shape[1] - 1):
            lowest = min(distances[y, x], distances[y, x + 1], distances[y + 1, x], distances[y + 1, x + 1])
            highest = max(highest, lowest)
    return float(highest)


@njit("UniTuple(f4, 2)(f4[:, ::1], f4[:, ::1], f4[:, ::1])", nogil=True, cache=True)
def compute_frame_distances(
    sorted_features: Features, lower_bounds: Features, upper_bounds: Features
) -> tuple[float, float]:
    """Return the maximum and the median, over `FRAME_QUANTILES`, of a quantile's distance from its bounds."""
    distances = np.zeros(len(_QUANTILES))
    for index, quantile in enumerate(_QUANTILES):
        for feature, values in enumerate(sorted_features):
            value = values[int(quantile * (len(values) - 1))]
            distances[index] += max(lower_bounds[index, feature] - value, value - upper_bounds[index, feature], 0) ** 2
    return np.sqrt(distances.max()), np.sqrt(np.median(distances))


@njit("f4[::1](f4[:, ::1], f4[:, ::1])", nogil=True, cache=True, fastmath=True)
def _compute_distances(features: Features, prototypes: Features) -> NDArray[np.float32]:
    tile_count = features.shape[1]
    nearest = np.full(tile_count, 1e12, np.float32)
    squared_distances = np.empty(tile_count, np.float32)
    for prototype in prototypes:
        brightness = features[BRIGHTNESS]
        prototype_brightness = prototype[BRIGHTNESS]
        for tile in range(tile_count):
            squared_distances[tile] = (brightness[tile] - prototype_brightness) ** 2
        for feature in range(1, len(prototype), 2):  # the other features are even in number
            first_values = features[feature]
            second_values = features[feature + 1]
            first = prototype[feature]
            second = prototype[feature + 1]
            for tile in range(tile_count):
                squared_distances[tile] += (first_values[tile] - first) ** 2 + (second_values[tile] - second) ** 2
        for tile in range(tile_count):
            nearest[tile] = min(nearest[tile], squared_distances[tile])
    return np.sqrt(nearest)


@njit(inline="always")
def _compute_second_difference(before: np.uint8, centre: np.uint8, after: np.uint8) -> np.uint16:
    """Return |before − 2 centre + after| in 16 bits, which vectorise well."""
    outer = np.add(np.uint16(before), np.uint16(after))
    inner = np.add(np.uint16(centre), np.uint16(centre))
    return np.subtract(max(outer, inner), min(outer, inner))


@njit(cache=True)
def _accumulate_row(
    above: Image, row: Image, below: Image, sums: NDArray[np.uint16], squares: NDArray[np.uint32]
) -> None:
    """Add each pixel of `row`, its two second differences and its square to the sums of its column."""
    levels = sums[0]
    across = sums[1]
    along = sums[2]
    for x in range(len(row)):
        level = np.uint16(row[x])
        levels[x] = np.add(levels[x], level)
        squares[x] = np.add(squares[x], np.uint32(np.multiply(level, level)))
    for x in range(len(row)):
        along[x] = np.add(along[x], _compute_second_difference(above[x], row[x], below[x]))
    centres = row[1:]
    rights = row[2:]
    inner_across = across[1:]
    for x in range(len(rights)):
        inner_across[x] = np.add(inner_across[x], _compute_second_difference(row[x], centres[x], rights[x]))


@njit(inline="always")
def _sum_tile(values: NDArray[np.unsignedinteger], start: int, count: int, step: int) -> float:
    total = np.uint32(0)
    for index in range(np.uint64(count)):
        total = np.add(total, np.uint32(values[np.uint64(start) + np.uint64(step) * index]))
    return float(total)


@njit(cache=True)
def _find_peak_level(image: Image) -> int:
    peak = np.uint8(0)
    for y in range(0, len(image), 4 * ROW_STEP):
        row = image[y]
        for x in range(len(row)):
            peak = np.maximum(peak, row[x])
    return int(peak)


@njit("f4[:, :, ::1](Array(u1, 2, 'C', True), Array(u1, 2, 'C', True), i8, i8, i8, i8)", nogil=True, cache=True)
def _measure_tiles(image: Image, interleaved: Image, left: int, right: int, tile_px: int, row_step: int) -> Features:
    """Return the ratios whose logarithms are the features. `interleaved` holds the RGB rows, or is empty."""
    height = len(image)
    width = right - left
    has_colour = len(interleaved) > 0
    feature_count = COLOUR_FEATURE_COUNT if has_colour else GREY_FEATURE_COUNT
    ratios = np.empty((feature_count, -(-height // tile_px), -(-width // tile_px)), np.float32)
    sums = np.empty((3, width), np.uint16)
    squares = np.empty(width, np.uint32)
    colour_sums = np.empty(3 * width if has_colour else 0, np.uint16)
    scale = row_step / tile_px**2
    peak = _find_peak_level(image)
    for tile_y in range(ratios.shape[1]):
        sums[:] = 0
        squares[:] = 0
        colour_sums[:] = 0
        top = min(tile_y * tile_px, height - tile_px)
        for sample in range(tile_px // row_step):
            y = min(max(top + sample * row_step + ROW_OFFSETS[sample % len(ROW_OFFSETS)] % row_step, 1), height - 2)
            _accumulate_row(image[y - 1, left:right], image[y, left:right], image[y + 1, left:right], sums, squares)
            if has_colour:
                colour_row = interleaved[y, 3 * left : 3 * right]
                for x in range(len(colour_sums)):
                    colour_sums[x] = np.add(colour_sums[x], np.uint16(colour_row[x]))
        levels = sums[0]
        across = sums[1]
        along = sums[2]
        for tile_x in range(ratios.shape[2]):
            x = min(tile_x * tile_px, width - tile_px)
            mean = scale * _sum_tile(levels, x, tile_px, 1)
            variance = max(scale * _sum_tile(squares, x, tile_px, 1) - mean**2, 0.0)
            level = mean + LEVEL_FLOOR
            ratios[0, tile_y, tile_x] = level
            ratios[1, tile_y, tile_x] = (scale * _sum_tile(across, x, tile_px, 1) + ROUGHNESS_FLOOR) / level
            ratios[2, tile_y, tile_x] = (scale * _sum_tile(along, x, tile_px, 1) + ROUGHNESS_FLOOR) / level
            ratios[3, tile_y, tile_x] = (np.sqrt(variance) + CONTRAST_FLOOR) / level
            clipping = max(1 - (255 - mean) / SATURATION_RAMP, min(1 - (peak - mean) / PEAK_RAMP, 1.0), 0.0)
            ratios[4, tile_y, tile_x] = 1 + (MAX_CLIPPING_RATIO - 1) * clipping
            if has_colour:
                ratios[5, tile_y, tile_x] = (scale * _sum_tile(colour_sums, 3 * x, tile_px, 3) + LEVEL_FLOOR) / level
                ratios[6, tile_y, tile_x] = (
                    scale * _sum_tile(colour_sums, 3 * x + 2, tile_px, 3) + LEVEL_FLOOR
                ) / level
    return ratios
