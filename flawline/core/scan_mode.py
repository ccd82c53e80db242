"""What differs between area mode, where each frame is a part, and line mode, where frames are blocks of a web.

`get_scan_mode` reads the `mode` setting once. All other code asks the returned object.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, override

from flawline.core.frames import Image, Mode, PositionSample, StreamPosition
from flawline.protocol.events import LengthUnit

QUALITY_SLICE_ROWS = 32


class ScanMode(ABC):
    """How the frames of a stream map onto the product."""

    name: ClassVar[Mode]
    """The value of the `mode` setting."""
    is_line_scan: ClassVar[bool]
    """Whether the sensor is a single row, so that consecutive frames form one continuous image."""
    accepts_partial_frames: ClassVar[bool]
    """Whether a frame with fewer rows than configured is usable."""

    @abstractmethod
    def select[T](self, *, area: T, line: T) -> T:
        """Return the argument named after this mode. A higher layer uses it to choose its own strategy once."""

    @abstractmethod
    def get_length_unit(self, is_calibrated: bool) -> LengthUnit:
        """Return the unit in which lots are measured."""

    @abstractmethod
    def get_step(self, position: StreamPosition) -> int:
        """Return `position` in odometer steps: frames in area mode, rows in line mode."""

    @abstractmethod
    def get_first_unreported_frame(self, position: StreamPosition) -> int:
        """Return the index of the first frame that can still produce an event at `position`."""

    @abstractmethod
    def to_stream_row(self, row: int, frame_rows: range) -> int:
        """Convert a row of a region's box to a stream row. `frame_rows` are the stream rows of the region's frame."""

    @abstractmethod
    def compute_span(self, first: PositionSample, last: PositionSample, rows: range) -> tuple[float, float]:
        """Return the odometer positions of a band's start and end, from the samples of its first and last frame."""

    @abstractmethod
    def compute_uninspected_fraction(self, lost_lane_count: int, lane_count: int) -> float:
        """Return the fraction of a band that counts as uninspected when some of its lanes are lost."""

    @abstractmethod
    def get_quality_slice_rows(self, band_row_count: int) -> int:
        """Return the height of the slices of a band that must each pass the exposure and noise check."""

    @abstractmethod
    def get_zone_mask_shape(self, image: Image) -> tuple[int, int]:
        """Return the shape of a zone mask for a band's `image`. A mask of one row applies to every row."""

    @abstractmethod
    def get_product_rows(self, band_rows: range) -> range | None:
        """Return the rows between the product's top and bottom edges, or None if it has no such edges."""

    @abstractmethod
    def get_inner_rows(self, band_row_count: int, margin_rows: int) -> range:
        """Return the rows of a band, counted from its first, that are not within `margin_rows` of another band."""

    @abstractmethod
    def get_reported_bottom_rows(self, band_rows: range, is_last_band: bool) -> tuple[int, ...]:
        """Return the bounds of the stream rows in which a band's defects end, or () if defects cannot span bands."""

    @abstractmethod
    def get_coordinate_system_id(self, frame_index: int) -> int:
        """Return an id that is equal for all frames whose boxes share a coordinate system."""

    @abstractmethod
    def get_along_origin(self, lot_start: PositionSample) -> PositionSample | None:
        """Return the sample from which a defect's `along_mm` is measured, or None for the top of its frame."""

    @abstractmethod
    def accepts_image_height(self, row_count: int, min_frame_rows: int, max_frame_rows: int) -> bool:
        """Return whether a band's image of `row_count` rows can come from frames within these heights."""


class AreaScan(ScanMode):
    """Each frame shows one part. Region coordinates are relative to the frame."""

    name = "area"
    is_line_scan = False
    accepts_partial_frames = False

    @override
    def select[T](self, *, area: T, line: T) -> T:
        return area

    @override
    def get_length_unit(self, is_calibrated: bool) -> LengthUnit:
        return "parts"

    @override
    def get_step(self, position: StreamPosition) -> int:
        return position.frame

    @override
    def get_first_unreported_frame(self, position: StreamPosition) -> int:
        return position.frame

    @override
    def to_stream_row(self, row: int, frame_rows: range) -> int:
        return frame_rows.start + row

    @override
    def compute_span(self, first: PositionSample, last: PositionSample, rows: range) -> tuple[float, float]:
        return first.position, first.position + 1

    @override
    def compute_uninspected_fraction(self, lost_lane_count: int, lane_count: int) -> float:
        return 1

    @override
    def get_quality_slice_rows(self, band_row_count: int) -> int:
        return band_row_count

    @override
    def get_zone_mask_shape(self, image: Image) -> tuple[int, int]:
        return len(image), image.shape[1]

    @override
    def get_product_rows(self, band_rows: range) -> range | None:
        return band_rows

    @override
    def get_inner_rows(self, band_row_count: int, margin_rows: int) -> range:
        return range(band_row_count)

    @override
    def get_reported_bottom_rows(self, band_rows: range, is_last_band: bool) -> tuple[int, ...]:
        return ()

    @override
    def get_coordinate_system_id(self, frame_index: int) -> int:
        return frame_index

    @override
    def get_along_origin(self, lot_start: PositionSample) -> PositionSample | None:
        return None

    @override
    def accepts_image_height(self, row_count: int, min_frame_rows: int, max_frame_rows: int) -> bool:
        return min_frame_rows <= row_count <= max_frame_rows


class LineScan(ScanMode):
    """Frames are consecutive blocks of a web. Region coordinates count stream rows."""

    name = "line"
    is_line_scan = True
    accepts_partial_frames = True

    @override
    def select[T](self, *, area: T, line: T) -> T:
        return line

    @override
    def get_length_unit(self, is_calibrated: bool) -> LengthUnit:
        return "mm" if is_calibrated else "rows"

    @override
    def get_step(self, position: StreamPosition) -> int:
        return position.row

    @override
    def get_first_unreported_frame(self, position: StreamPosition) -> int:
        return position.first_unreported_frame

    @override
    def to_stream_row(self, row: int, frame_rows: range) -> int:
        return row

    @override
    def compute_span(self, first: PositionSample, last: PositionSample, rows: range) -> tuple[float, float]:
        return first.compute_position(rows.start), last.compute_position(rows.stop)

    @override
    def compute_uninspected_fraction(self, lost_lane_count: int, lane_count: int) -> float:
        return lost_lane_count / lane_count

    @override
    def get_quality_slice_rows(self, band_row_count: int) -> int:
        # A mean over the whole band would hide a short flicker.
        return QUALITY_SLICE_ROWS

    @override
    def get_zone_mask_shape(self, image: Image) -> tuple[int, int]:
        return 1, image.shape[1]

    @override
    def get_product_rows(self, band_rows: range) -> range | None:
        return None

    @override
    def get_inner_rows(self, band_row_count: int, margin_rows: int) -> range:
        return range(margin_rows, band_row_count - margin_rows)

    @override
    def get_reported_bottom_rows(self, band_rows: range, is_last_band: bool) -> tuple[int, ...]:
        # A region that touches the band's last row is reported with the next band, unless the stream ends here.
        return band_rows.start, band_rows.stop + is_last_band

    @override
    def get_coordinate_system_id(self, frame_index: int) -> int:
        return 0

    @override
    def get_along_origin(self, lot_start: PositionSample) -> PositionSample | None:
        return lot_start

    @override
    def accepts_image_height(self, row_count: int, min_frame_rows: int, max_frame_rows: int) -> bool:
        return True


AREA_SCAN: ScanMode = AreaScan()
LINE_SCAN: ScanMode = LineScan()
_SCAN_MODES = {scan_mode.name: scan_mode for scan_mode in (AREA_SCAN, LINE_SCAN)}
_SCAN_MODES_BY_UNIT = {"parts": AREA_SCAN, "rows": LINE_SCAN, "mm": LINE_SCAN}


def get_scan_mode(name: Mode) -> ScanMode:
    """Return the scan mode for a value of the `mode` setting."""
    return _SCAN_MODES[name]


def get_unit_scan_mode(unit: LengthUnit) -> ScanMode:
    """Return the scan mode of a lot whose length is in `unit`."""
    return _SCAN_MODES_BY_UNIT[unit]
