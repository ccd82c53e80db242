"""Phase slips on training patches."""

import cv2
import numpy as np
import pytest

from flawline.training.augmentation.patch_defects import Patch
from flawline.training.augmentation.phase_slips import draw_phase_slip

SIDE = 96
PERIOD_PX = 6
ROWS, COLUMNS = np.indices((SIDE, SIDE))
WEAVE = 1 + 0.3 * np.cos(2 * np.pi * ROWS / PERIOD_PX) * np.cos(2 * np.pi * COLUMNS / PERIOD_PX)
NOISE = np.random.default_rng(0).normal(0, 0.01, (SIDE, SIDE))


def draw_phase_slips(pixels):
    rng = np.random.default_rng(0)
    background = Patch(pixels.astype(np.float32), np.zeros((SIDE, SIDE), np.uint8))
    return [draw_phase_slip(background, rng) for _ in range(30)]


@pytest.mark.parametrize("gains", [1, (0.5, 1, 1.5)], ids=["grey", "colour"])
def test_phase_slip_breaks_the_period_of_a_weave_at_its_mask(gains):
    is_along_web = set()
    for patch in draw_phase_slips(np.multiply.outer(WEAVE + NOISE, gains)):
        luminance, mask = np.atleast_3d(patch.pixels).mean(2), patch.mask
        is_along_web.add(bool(mask[0].any() and mask[-1].any()))
        if mask[0].any():
            luminance, mask = luminance.T, mask.T
        errors = np.abs(luminance[PERIOD_PX:] - luminance[:-PERIOD_PX])[:-PERIOD_PX].mean(1)
        is_seam = (mask[PERIOD_PX:, 0] | mask[:-PERIOD_PX, 0])[:-PERIOD_PX] > 0
        is_seam = cv2.dilate(is_seam.view(np.uint8)[:, None], np.ones((PERIOD_PX, 1), np.uint8))[:, 0] > 0
        assert errors[is_seam].max() > 3 * errors[~is_seam].max()
    assert is_along_web == {False, True}


@pytest.mark.parametrize(
    "pixels",
    [np.zeros((SIDE, SIDE)), 1 + 20 * NOISE, 1 + (COLUMNS > 40) + NOISE],
    ids=["black", "noise", "edge"],
)
def test_phase_slip_is_not_drawn_without_a_periodic_texture(pixels):
    assert draw_phase_slips(pixels) == [None] * 30
