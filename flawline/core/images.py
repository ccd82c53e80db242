"""Encoding and downsampling images."""

import base64
import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from flawline.core.colour import swap_red_and_blue
from flawline.core.frames import Image

MAX_JPEG_SIDE_PX = 65_000
JPEG_QUALITY = 90


def encode_png(image: Image | NDArray[np.uint16]) -> bytes:
    """Return a grey or RGB `image` as the content of a PNG file."""
    return cv2.imencode(".png", swap_red_and_blue(image))[1].tobytes()


def encode_jpeg(image: Image, max_pixels: int, quality: int = JPEG_QUALITY, has_full_chroma: bool = False) -> bytes:
    """Return a grey or RGB `image` as the content of a JPEG file, downsampled to at most `max_pixels`."""
    # Linear interpolation is the fastest that does not look blocky.
    image = downsample_image(image, max_pixels, cv2.INTER_LINEAR, MAX_JPEG_SIDE_PX)
    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444 if has_full_chroma else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    parameters = (cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling)
    return cv2.imencode(".jpg", swap_red_and_blue(image), parameters)[1].tobytes()


def downsample_image(
    image: NDArray[Any], max_pixels: int, interpolation: int, max_side: float = math.inf
) -> NDArray[Any]:
    """Return `image` with at most `max_pixels` pixels and `max_side` pixels a side.

    The factor is an integer, for which OpenCV has fast paths. An image within the limits is returned unchanged.
    """
    height, width = image.shape[:2]
    factor = math.ceil(max(math.sqrt(height * width / max_pixels), max(height, width) / max_side))
    if factor <= 1:
        return image
    size = [max(side // factor, 1) for side in (width, height)]
    return cv2.resize(image, size, interpolation=interpolation)


def make_data_uri(content: bytes, media_type: str) -> str:
    """Return `content` as a base64 `data:` URI."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
