"""Synthetic input images of any size."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import cv2
import numpy as np

TYPICAL_SIZE = "4096×256"
CELL_PX = 32
"""Defects are centred in the cells of a grid, so that they never touch."""
CACHE_EXCEEDING_PIXEL_COUNT = 40_000_000
"""A set of images with more pixels than this does not fit in the CPU cache."""
MAX_IMAGE_COUNT = 64


def parse_size(text):
    """Return (width, height) for text such as `4096×256` or `4096x256`."""
    return tuple(map(int, re.split("[×x]", text)))


def make_image(width, height, defect_count, seed=0):
    """Return grey noise with bright spots, each of which the `starter` recipe reports as one defect."""
    rng = np.random.default_rng(seed)
    image = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32) * 9 + 60, (3, 3), 0).astype(np.uint8)
    column_count = width // CELL_PX
    for cell_index in rng.choice(column_count * (height // CELL_PX), defect_count, replace=False).tolist():
        row, column = divmod(cell_index, column_count)
        centre = (CELL_PX * column + CELL_PX // 2, CELL_PX * row + CELL_PX // 2)
        cv2.circle(image, centre, int(rng.integers(6, 11)), 255, -1)
    return cv2.blur(image, (4, 4))


@cache
def make_images(size, defect_count=1):
    """Return enough distinct images to exceed the CPU cache, but at most `MAX_IMAGE_COUNT`. Callers share them."""
    width, height = parse_size(size)
    image_count = min(CACHE_EXCEEDING_PIXEL_COUNT // (width * height) + 1, MAX_IMAGE_COUNT)
    with ThreadPoolExecutor() as executor:
        return list(executor.map(partial(make_image, width, height, defect_count), range(image_count)))


def write_image_sequence(directory, images, file_count=None):
    """Write `images` as numbered files, repeated as hard links up to `file_count`, and return `directory`."""
    directory.mkdir(parents=True)
    paths = [directory / f"{index}.png" for index in range(file_count or len(images))]
    with ThreadPoolExecutor() as executor:
        assert all(executor.map(cv2.imwrite, map(str, paths), images))
    for index in range(len(images), len(paths)):
        paths[index].hardlink_to(paths[index % len(images)])
    return directory
