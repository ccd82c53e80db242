"""The decoder of image files, for images and masks alike. The content selects the format, whatever the file's name."""

from pathlib import Path

import cv2

from flawline.acquisition.decoding.decoded_image import DecodedImage, DecodeError, apply_orientation, check_memory
from flawline.acquisition.decoding.jpeg import JPEG_SIGNATURE, decode_jpeg
from flawline.acquisition.decoding.png import PNG_SIGNATURE, decode_png
from flawline.acquisition.decoding.raster import decode_raster
from flawline.acquisition.decoding.tiff import TIFF_SIGNATURES, decode_tiff
from flawline.common.errors import InputError

__all__ = ["DecodedImage", "apply_orientation", "decode_content", "decode_image"]

MAX_FILE_BYTES = (1 << 31) - 1


def decode_image(path: Path, as_grey: bool = False) -> DecodedImage:
    """Return the image in the file at `path`, or raise `InputError` with the cause.

    With `as_grey`, `pixels` is the luminance, and the alpha channel and the palette are not read.
    """
    try:
        _check_file_size(path)
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the file") from None
    except MemoryError:
        raise _build_memory_error(str(path)) from None
    return decode_content(content, str(path), as_grey)


def decode_content(content: bytes, name: str, as_grey: bool = False) -> DecodedImage:
    """Return the image that `content` encodes, as `decode_image` does. Error messages start with `name`."""
    try:
        if content.startswith(JPEG_SIGNATURE):
            return decode_jpeg(content, as_grey)
        if content.startswith(PNG_SIGNATURE):
            return decode_png(content, as_grey)
        if content.startswith(TIFF_SIGNATURES):
            return decode_tiff(content, as_grey)
        return decode_raster(content, as_grey)
    except DecodeError as error:
        raise InputError(f"{name}: {error}") from None
    except MemoryError:
        raise _build_memory_error(name) from None
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise _build_memory_error(name) from None
        raise InputError(f"{name}: OpenCV cannot decode it ({error.err}); replace or remove it") from None


def _check_file_size(path: Path) -> None:
    if (size_bytes := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path}: has {size_bytes:,} bytes, and the limit is {MAX_FILE_BYTES:,}; split the image")
    check_memory(size_bytes)


def _build_memory_error(name: str) -> InputError:
    return InputError(f"{name}: too large for the available memory; split the image")
