"""Synthetic faults of a periodic texture, such as a missing or doubled thread in a weave."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from flawline.core.colour import to_grey
from flawline.datasets.annotated_images import AnnotatedImage
from flawline.segmentation.network_branch import FloatImage
from flawline.training.augmentation.patch_defects import Patch
from flawline.training.augmentation.patch_sampler import PATCH_SIDE, PatchSampler

MIN_PERIOD_PX = 4
MAX_PERIOD_PX = 11
MAX_SHIFT_PX = 5
MAX_LAG_PX = MAX_PERIOD_PX + MAX_SHIFT_PX
MAX_SEAM_WIDTH_PX = 14
MIN_PERIODIC_CORRELATION = 0.5
MAX_SLIPPED_CORRELATION = -0.35
"""A slip is visible only if the texture repeats across the seam, and the shift breaks that repetition."""
SHADING_FILTER_SIZE = (15, 15)
SLIPPED_FRACTION = 0.5
MAX_PROBED_IMAGE_COUNT = 16
PROBE_POSITIONS = (0.25, 0.5, 0.75)
"""As fractions of an image's width."""


class PhaseSlipSampler(PatchSampler):
    """Draws patches whose only synthetic defects are phase slips."""

    def _draw_patch(self) -> Patch:
        background = self._crop_background()
        slipped = draw_phase_slip(background, self.rng) if self.rng.random() < SLIPPED_FRACTION else None
        return slipped or background


def has_periodic_texture(images: Sequence[AnnotatedImage]) -> bool:
    """Return whether a phase slip would be visible in most of a sample of patches of `images`."""
    is_periodic = []
    for annotated in images[:MAX_PROBED_IMAGE_COUNT]:
        height, width = annotated.image.shape
        if min(height, width) < PATCH_SIDE:
            return False
        for position in PROBE_POSITIONS:
            top = (height - PATCH_SIDE) // 2
            left = int(position * (width - PATCH_SIDE))
            pixels = annotated.image[top : top + PATCH_SIDE, left : left + PATCH_SIDE].astype(np.float32)
            is_periodic.append(any(len(_list_visible_shifts(one)) for one in (pixels, pixels.T)))
    return 2 * sum(is_periodic) > len(is_periodic)


def draw_phase_slip(background: Patch, rng: np.random.Generator) -> Patch | None:
    """Return `background` with its texture shifted on one side of a seam along or across the web.

    Return None if that would be invisible, as in a texture that is not periodic.
    """
    if rng.random() < 0.5:
        return _draw_horizontal_seam(background, rng)
    slipped = _draw_horizontal_seam(_transpose_patch(background), rng)
    return slipped and _transpose_patch(slipped)


def _draw_horizontal_seam(background: Patch, rng: np.random.Generator) -> Patch | None:
    shifts = _list_visible_shifts(background.pixels)
    if not len(shifts):
        return None
    side = len(background.mask)
    width = int(rng.integers(1, MAX_SEAM_WIDTH_PX + 1))
    top = int(rng.integers(side // 8, side - side // 8 - width))
    rows, columns = np.indices((side, side), np.float32)
    ramp = np.clip((rows - top) / width, 0, 1)
    shift_y, shift_x = shifts[rng.integers(len(shifts))].tolist()
    pixels = cv2.remap(
        background.pixels, columns + shift_x * ramp, rows + shift_y * ramp, cv2.INTER_CUBIC, None, cv2.BORDER_REFLECT
    )
    mask = background.mask.copy()
    mask[top - 1 : top + width + 2] = 1
    return Patch(np.maximum(pixels, 0), mask)


def _list_visible_shifts(pixels: FloatImage) -> NDArray[np.intp]:
    """Return the shifts, in rows and columns, that break the texture's strongest repetition down the rows."""
    luminance = to_grey(pixels)
    # With only the sign, a few strong edges do not count as a texture.
    texture = np.sign(luminance - cv2.blur(luminance, SHADING_FILTER_SIZE))
    centre = slice(MAX_LAG_PX, -MAX_LAG_PX)
    correlations = cv2.matchTemplate(texture, texture[centre, centre], cv2.TM_CCOEFF_NORMED)
    # This keeps the lags within `MAX_SHIFT_PX` of the candidate periods.
    correlations = correlations[MAX_LAG_PX + MIN_PERIOD_PX - MAX_SHIFT_PX :]
    periods = slice(MAX_SHIFT_PX, -MAX_SHIFT_PX)
    _, peak, _, (left, top) = cv2.minMaxLoc(correlations[periods, periods])
    window_side = 2 * MAX_SHIFT_PX + 1
    shifts = np.argwhere(correlations[top : top + window_side, left : left + window_side] < MAX_SLIPPED_CORRELATION)
    return shifts - MAX_SHIFT_PX if peak >= MIN_PERIODIC_CORRELATION else shifts[:0]


def _transpose_patch(patch: Patch) -> Patch:
    return Patch(cv2.transpose(patch.pixels), cv2.transpose(patch.mask))
