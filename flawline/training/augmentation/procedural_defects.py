"""Synthetic defects of many shapes and appearances, for a network that has few or no real ones to learn from."""

import math
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from flawline.core.colour import to_grey
from flawline.core.frames import Image
from flawline.segmentation.network_branch import FloatImage
from flawline.training.augmentation.patch_defects import Patch, blend_patch, dilate_mask, draw_synthetic_defect

CONSPICUOUS_PROBABILITY = 0.15
CONSPICUOUS_CONTRASTS = (0.5, 2.0)
"""Conspicuous defects come from `draw_synthetic_defect`, whose contrast does not depend on their size."""
MIN_CONTRAST = 0.07
MAX_CONTRAST = 0.8
MIN_TEXTURE_DIFFERENCE = 0.06
"""These are fractions of the local brightness. A smaller change of texture would label invisible defects."""
BRIGHTNESS_OFFSET = 0.1
"""Added to the local brightness, so that a defect on a black background is visible."""
MIN_DARKENED_BRIGHTNESS = 0.2
DARK_PROBABILITY = 0.6
RECOLOURED_PROBABILITY = 0.3
MIN_COLOUR_DIFFERENCE = 0.3
"""The distance in RGB, as a fraction of the local brightness, by which a recoloured defect differs at least."""
MIN_TEXTURED_THICKNESS_PX = 3
MAX_FILTER_SIDE_PX = 15
SURROUNDINGS_SIDE_PX = 25
SHADING_FILTER_SIZE = (31, 31)
SUBPIXEL_BITS = 2


class _Shape(NamedTuple):
    mask: Image
    thickness_px: float


class _ShapeType(NamedTuple):
    draw: Callable[[int, np.random.Generator], _Shape]
    weight: float
    signal_to_noise_range: tuple[float, float]
    """A long shape is visible at a lower ratio than a compact one."""
    texture_probability: float
    """The probability that the defect changes the texture instead of the brightness."""


def draw_procedural_defect(background: Patch, rng: np.random.Generator) -> Patch:
    """Return `background` with a spot, blob, crack or band that differs in brightness, colour or texture.

    The contrast is relative to the background's variation at the defect's own scale, so a faint stain can be drawn
    on a strong but fine weave.
    """
    if rng.random() < CONSPICUOUS_PROBABILITY:
        return draw_synthetic_defect(background, CONSPICUOUS_CONTRASTS, rng)
    weights = np.array([shape_type.weight for shape_type in _SHAPE_TYPES])
    shape_type = _SHAPE_TYPES[rng.choice(len(weights), p=weights / weights.sum())]
    shape = shape_type.draw(len(background.mask), rng)
    pixels = background.pixels
    luminance = np.asarray(to_grey(pixels), np.float32)
    brightness = cv2.mean(luminance, shape.mask)[0]
    scale = brightness + BRIGHTNESS_OFFSET
    min_ratio, max_ratio = shape_type.signal_to_noise_range
    min_amplitude = max(min_ratio * _measure_noise(luminance, shape), MIN_CONTRAST * scale)
    amplitude = min(min_amplitude * _sample_log_uniform(1, max_ratio / min_ratio, rng), MAX_CONTRAST * scale)

    foreground = None
    if shape.thickness_px >= MIN_TEXTURED_THICKNESS_PX and rng.random() < shape_type.texture_probability:
        textured = _change_texture(pixels, shape.mask, max(amplitude, 2 * MIN_CONTRAST * brightness), rng)
        if np.abs(textured - pixels)[shape.mask > 0].mean() > MIN_TEXTURE_DIFFERENCE * scale:
            foreground = textured
    if foreground is None and pixels.ndim == 3 and rng.random() < RECOLOURED_PROBABILITY:
        shift = _sample_colour(scale, rng) - np.array(cv2.mean(pixels, shape.mask)[:3], np.float32)
        if np.linalg.norm(shift) > max(MIN_COLOUR_DIFFERENCE * scale, 2 * min_amplitude):
            foreground = np.maximum(pixels + shift, 0)
    if foreground is None:
        is_dark = brightness > MIN_DARKENED_BRIGHTNESS and rng.random() < DARK_PROBABILITY
        mottling = 1 + rng.uniform(0, 0.4) * _sample_noise(len(pixels), _sample_log_uniform(2, 12, rng), rng)
        foreground = _add_tinted(pixels, (-amplitude if is_dark else amplitude) * mottling, rng)
    edge_sigma_px = max(min(shape.thickness_px, 12) * rng.uniform(0, 0.25), 0.5)
    opacity = cv2.GaussianBlur(shape.mask.astype(np.float32), (0, 0), edge_sigma_px)
    return blend_patch(background, foreground, opacity / opacity.max(), shape.mask)


def _measure_noise(luminance: FloatImage, shape: _Shape) -> float:
    """Return the standard deviation around `shape` of a band-pass filter that matches its thickness."""
    side = int(min(shape.thickness_px, MAX_FILTER_SIDE_PX)) | 1
    response = cv2.blur(luminance, (side, side)) - cv2.blur(luminance, (3 * side + 8,) * 2)
    _, deviation = cv2.meanStdDev(response, mask=dilate_mask(shape.mask, SURROUNDINGS_SIDE_PX))
    return float(deviation[0, 0])


def _change_texture(pixels: FloatImage, mask: Image, amplitude: float, rng: np.random.Generator) -> FloatImage:
    """Return `pixels` roughened by about `amplitude`, rotated, or rescaled across the shape in `mask`."""
    side = len(pixels)
    choice = rng.random()
    if choice < 0.3:
        noise = _sample_noise(side, _sample_log_uniform(1.5, 6, rng), rng)
        return _add_tinted(pixels, amplitude * (0.7 * noise - rng.uniform(0, 0.5)), rng)
    if choice < 0.7:
        matrix = cv2.getRotationMatrix2D((side / 2, side / 2), rng.uniform(20, 160), _sample_log_uniform(0.7, 1.5, rng))
    else:
        left, top, width, height = cv2.boundingRect(mask)
        axis, centre = (0, left + width / 2) if width < height else (1, top + height / 2)
        factor = _sample_log_uniform(1.3, 2.5, rng) ** rng.choice((-1, 1))
        matrix = np.eye(2, 3)
        matrix[axis, [axis, 2]] = factor, centre * (1 - factor)
    warped = cv2.warpAffine(pixels, matrix, (side, side), borderMode=cv2.BORDER_REFLECT)
    return np.maximum(warped + cv2.blur(pixels - warped, SHADING_FILTER_SIZE), 0)  # keeps the shading


def _add_tinted(pixels: FloatImage, offsets: np.ndarray, rng: np.random.Generator) -> FloatImage:
    """Return `pixels` plus `offsets`, which get a random hue if `pixels` has colour. The result is not negative."""
    if pixels.ndim == 3:
        offsets = offsets[..., None] * np.exp(rng.normal(0, 0.25, 3)).astype(np.float32)
    return np.maximum(pixels + offsets, 0)


def _sample_colour(brightness: float, rng: np.random.Generator) -> FloatImage:
    """Return an RGB colour of any hue and of roughly this `brightness`, as of rust, paint or a foreign body."""
    return (3 * rng.dirichlet((2, 2, 2)) * brightness * _sample_log_uniform(0.6, 2, rng)).astype(np.float32)


def _draw_spot(side: int, rng: np.random.Generator) -> _Shape:
    radius = _sample_log_uniform(1.5, 10, rng)
    unit = 1 << SUBPIXEL_BITS
    radii = int(unit * radius * rng.uniform(1, 2.2)), int(unit * radius)
    centre = (unit * _sample_centre(side, rng)).tolist()
    mask = np.zeros((side, side), np.uint8)
    cv2.ellipse(mask, centre, radii, rng.uniform(0, 180), 0, 360, 1, cv2.FILLED, shift=SUBPIXEL_BITS)
    return _Shape(mask, 2 * radius)


def _draw_blob(side: int, rng: np.random.Generator) -> _Shape:
    radius = _sample_log_uniform(5, 30, rng)
    x, y = _sample_centre(side, rng)
    rows, columns = np.ogrid[:side, :side]
    distances = np.hypot(columns - x, rows - y)
    radii = radius * (1 + 0.3 * _sample_noise(side, radius * rng.uniform(0.3, 0.8), rng))
    return _Shape((distances < np.maximum(radii, 2)).view(np.uint8), radius)


def _draw_crack(side: int, rng: np.random.Generator) -> _Shape:
    angles = rng.uniform(0, math.pi) + np.cumsum(rng.normal(0, 0.25, 6))
    points = np.cumsum(np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(4, 22), axis=0)
    points += _sample_centre(side, rng) - points[len(points) // 2]
    width = round(_sample_log_uniform(1, 5, rng))
    mask = cv2.polylines(np.zeros((side, side), np.uint8), [points.astype(np.int32)], False, 1, width)
    return _Shape(mask, width + 1)


def _draw_band(side: int, rng: np.random.Generator) -> _Shape:
    """Return a straight band along or across the web, which crosses the patch or ends in it."""
    width = round(_sample_log_uniform(2, 20, rng))
    left, end = _sample_centre(side, rng)
    rows = slice(None) if rng.random() < 0.6 else slice(end) if end > side // 2 else slice(end, None)
    mask = np.zeros((side, side), np.uint8)
    mask[rows, max(left - width // 2, 0) : left - width // 2 + width] = 1
    return _Shape(np.ascontiguousarray(mask.T) if rng.random() < 0.5 else mask, width)


def _sample_centre(side: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(side // 12, side - side // 12, 2)


def _sample_noise(side: int, grain_px: float, rng: np.random.Generator) -> FloatImage:
    """Return a square of smooth Gaussian noise of about unit variance."""
    knot_count = max(int(side / grain_px), 2) + 1
    knots = rng.standard_normal((knot_count, knot_count), np.float32)
    return np.asarray(cv2.resize(knots, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)


def _sample_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


_SHAPE_TYPES = (
    _ShapeType(_draw_spot, weight=7, signal_to_noise_range=(2.2, 10), texture_probability=0),
    _ShapeType(_draw_blob, weight=5, signal_to_noise_range=(4, 14), texture_probability=0.55),
    _ShapeType(_draw_crack, weight=4, signal_to_noise_range=(1.8, 9), texture_probability=0),
    _ShapeType(_draw_band, weight=3, signal_to_noise_range=(1.8, 9), texture_probability=0.55),
)
