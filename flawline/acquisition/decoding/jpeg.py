"""Decoding JPEG files strictly.

JPEG has no checksum, and by default libjpeg invents the pixels that a damaged file lacks. Here its warnings are errors,
and the segments are checked for the damage that it accepts without a warning.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import simplejpeg
from numpy.typing import NDArray

from flawline.acquisition.decoding.decoded_image import (
    DecodedImage,
    DecodeError,
    build_damage_error,
    check_size,
    parse_orientation,
)
from flawline.acquisition.decoding.raster import decode_pixels

JPEG_SIGNATURE = b"\xff\xd8"
END_OF_IMAGE = 0xD9
END_MARKER = bytes([0xFF, END_OF_IMAGE])
START_OF_SCAN = 0xDA
HUFFMAN_TABLES = 0xC4
EXIF_MARKER = 0xE1
EXIF_PREFIX = b"Exif\0\0"
JFIF_MARKER = 0xE0
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {HUFFMAN_TABLES, 0xC8, 0xCC}
SEQUENTIAL_HUFFMAN_MARKERS = (0xC0, 0xC1)
PROGRESSIVE_MARKERS = (0xC2, 0xCA)
MARKER_PATTERN = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
"""Any marker that starts a segment or ends the image. A stuffed byte or a restart marker is part of a scan."""
FRAME_HEADER = struct.Struct(">BHHB")
COEFFICIENT_COUNT = 64
ZERO_RUN = bytes(128)
KEPT_ZERO_COUNTS = (0, 1, 2)
"""How many of the zeros at the end of a scan may be data: a stuffed byte, or the end of the last code."""
UNKNOWN_SUBSAMPLING_MESSAGE = "subsampling"


class _Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_start: int
    scan_end: int
    """The byte range up to the next marker. It is entropy-coded data after a scan header, and otherwise padding."""


class _FrameHeader(NamedTuple):
    marker: int
    component_ids: bytes


def decode_jpeg(content: bytes, as_grey: bool) -> DecodedImage:
    """Return the image in `content`."""
    segments = list(_iter_segments(content))
    frame = _parse_frame_header(segments)
    _check_scan_coverage(segments, frame)
    _check_zero_runs(content, segments, frame)
    pixels = _decode_strictly(content, segments, frame, as_grey or len(frame.component_ids) == 1)
    exif_blocks = (segment.payload for segment in segments if segment.marker == EXIF_MARKER)
    exif_content = next((block for block in exif_blocks if block.startswith(EXIF_PREFIX)), None)
    image = DecodedImage(pixels, is_lossy=True)
    return image.orient_arrays(parse_orientation(exif_content)) if exif_content else image


def _iter_segments(content: bytes) -> Iterator[_Segment]:
    """Yield the segments before the end marker. What follows that marker, such as a preview image, is ignored."""
    match = MARKER_PATTERN.search(content, len(JPEG_SIGNATURE))
    while match:
        marker = match[0][1]
        if marker == END_OF_IMAGE:
            return
        start = match.end()
        end = start + max(int.from_bytes(content[start : start + 2]), 2)
        match = MARKER_PATTERN.search(content, end)
        yield _Segment(marker, content[start + 2 : end], end, match.start() if match else len(content))
    raise build_damage_error("JPEG", "it has no end marker, so it is truncated or its end is overwritten")


def _parse_frame_header(segments: list[_Segment]) -> _FrameHeader:
    segment = next((segment for segment in segments if segment.marker in FRAME_MARKERS), None)
    if segment is None or len(segment.payload) <= FRAME_HEADER.size:
        raise build_damage_error("JPEG", "it has no frame header")
    precision_bits, height, width, _ = FRAME_HEADER.unpack_from(segment.payload)
    if precision_bits != 8:
        raise DecodeError(f"a JPEG with {precision_bits}-bit samples is not supported; save it as PNG or TIFF")
    check_size(width, height)
    return _FrameHeader(segment.marker, component_ids=segment.payload[FRAME_HEADER.size :: 3])


def _check_scan_coverage(segments: list[_Segment], frame: _FrameHeader) -> None:
    """Refuse a file that ends between two scans, which would decode as a blurred or discoloured image."""
    missing_coefficients = {component_id: set(range(COEFFICIENT_COUNT)) for component_id in frame.component_ids}
    for segment in segments:
        if segment.marker != START_OF_SCAN or len(segment.payload) < 4:
            continue
        first, last, approximation = segment.payload[-3:]
        if frame.marker not in PROGRESSIVE_MARKERS:
            first, last, approximation = 0, COEFFICIENT_COUNT - 1, 0
        if approximation & 0x0F == 0:  # the scan includes the least significant bit
            for component_id in segment.payload[1:-3:2]:
                missing_coefficients.get(component_id, set()).difference_update(range(first, last + 1))
    if any(missing_coefficients.values()):
        raise build_damage_error("JPEG", "some of its scans are missing")


def _check_zero_runs(content: bytes, segments: list[_Segment], frame: _FrameHeader) -> None:
    """Refuse zeros inside a scan, such as a lost disk sector. They are valid codes, so they can decode without error.

    An encoder writes a long run of zeros only for a flat region, and only if the all-zero code is the end of block.
    """
    if frame.marker not in SEQUENTIAL_HUFFMAN_MARKERS:
        return
    for segment in segments:
        if segment.marker != START_OF_SCAN or content.find(ZERO_RUN, segment.scan_start, segment.scan_end) < 0:
            continue
        unpadded_scan = _strip_padding(content[segment.scan_start : segment.scan_end])
        ac_table_ids = {selector & 0x0F for selector in segment.payload[2:-3:2]}
        if ZERO_RUN in unpadded_scan and not ac_table_ids <= _find_zero_end_of_block_tables(segments):
            raise build_damage_error("JPEG", "part of its pixel data is overwritten with zeros")


def _find_zero_end_of_block_tables(segments: list[_Segment]) -> set[int]:
    """Return the ids of the AC tables whose first symbol, which has the all-zero code, is the end of block."""
    table_ids = set()
    for tables in (segment.payload for segment in segments if segment.marker == HUFFMAN_TABLES):
        offset = 0
        while offset + 17 < len(tables):  # a table is its class and id, 16 code counts, and its symbols
            if tables[offset] >> 4 == 1 and tables[offset + 17] == 0:
                table_ids.add(tables[offset] & 0x0F)
            offset += 17 + sum(tables[offset + 1 : offset + 17])
    return table_ids


def _decode_strictly(content: bytes, segments: list[_Segment], frame: _FrameHeader, as_grey: bool) -> NDArray[Any]:
    is_cmyk = len(frame.component_ids) == 4
    colour_space = "CMYK" if is_cmyk else "GRAY" if as_grey else "RGB"
    try:
        pixels = simplejpeg.decode_jpeg(content, colour_space, strict=True)
    except ValueError as error:
        if UNKNOWN_SUBSAMPLING_MESSAGE in str(error):
            raise DecodeError("its chroma subsampling is not supported; save it as PNG, or as 4:2:0") from None
        for kept_zero_count in KEPT_ZERO_COUNTS:
            with suppress(ValueError):
                normalized_content = _normalize_segments(content, segments, frame, kept_zero_count)
                pixels = simplejpeg.decode_jpeg(normalized_content, colour_space, strict=True)
                break
        else:
            raise build_damage_error("JPEG", str(error)) from None
    if is_cmyk:
        return decode_pixels(content, as_grey, "JPEG").pixels
    return pixels[..., 0] if as_grey else pixels


def _normalize_segments(content: bytes, segments: list[_Segment], frame: _FrameHeader, kept_zero_count: int) -> bytes:
    """Return `content` without the harmless deviations that cameras write and libjpeg warns about.

    Those are padding between segments, zeros after a scan, an unknown JFIF version, and wrong values in the unused
    fields of a sequential scan's header. If the zeros replace pixel data, the shortened scan fails to decode.
    """
    parts = [JPEG_SIGNATURE]
    for marker, payload, scan_start, scan_end in segments:
        scan = b""
        if marker == START_OF_SCAN:
            scan = content[scan_start:scan_end]
            scan = scan[: len(_strip_padding(scan)) + kept_zero_count]
            if frame.marker in SEQUENTIAL_HUFFMAN_MARKERS:
                payload = payload[:-3] + bytes([0, COEFFICIENT_COUNT - 1, 0])
        elif marker == JFIF_MARKER and payload.startswith(b"JFIF\0"):
            payload = b"JFIF\0\1\1" + payload[7:]
        parts += [bytes([0xFF, marker]), (len(payload) + 2).to_bytes(2), payload, scan]
    return b"".join([*parts, END_MARKER])


def _strip_padding(scan: bytes) -> bytes:
    """Return `scan` without the fill bytes of the next marker, and without the zeros before them."""
    return scan.rstrip(b"\xff").rstrip(b"\0")
