"""Grey and colour images. A colour image is H×W×3, in RGB order."""

from typing import Any

import cv2
from numpy.typing import NDArray

from flawline.core.frames import Image


def is_colour(image: NDArray[Any]) -> bool:
    """Return whether `image` has colour channels."""
    return image.ndim == 3


def to_grey(image: NDArray[Any]) -> NDArray[Any]:
    """Return the luminance (ITU-R BT.601) of a colour image. A grey image is returned unchanged."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) if is_colour(image) else image


def to_rgb(image: Image) -> Image:
    """Return a grey image with three equal channels. A colour image is returned unchanged."""
    return image if is_colour(image) else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def swap_red_and_blue(image: NDArray[Any]) -> NDArray[Any]:
    """Convert between RGB and the BGR order of OpenCV's codecs. A grey image is returned unchanged."""
    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if is_colour(image) else image
