"""The gate between a camera and inspection: pause, stop, the frame limit, and signals from other threads."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

from msgspec.structs import replace

from flawline.acquisition.camera import Camera, set_colour_mode
from flawline.acquisition.flat_field import FlatField
from flawline.acquisition.part_ids import PartIdMatcher, PartSettings
from flawline.common.errors import InputError
from flawline.core.frames import AlarmSignal, Frame, FrameLoss, StreamItem, StreamSignal, count_frames
from flawline.daemon.pipeline.alarms import RESUMED_MESSAGE
from flawline.daemon.pipeline.frozen_frames import FrozenFrameDetector
from flawline.daemon.pipeline.signals import Changeover
from flawline.inspection.image_quality import CAUSE_MESSAGES

READ_TIMEOUT_S = 0.05
HOLD_POLL_INTERVAL_S = 0.01
GAP_INTERVAL_S = 1.0
HOLD_MESSAGES = {"paused": "inspection is paused", "journal": "the journal could not be written"}
EMPTY_SOURCE_MESSAGE = "the source is empty; check `source`"


class FrameGate:
    """An iterator over a camera's stream. Other threads set the `is_…` attributes and append to `signals`.

    The gate is on hold while it is paused or the journal has failed. A source with backpressure then waits; the
    frames of any other source are dropped and reported as lost. When nothing arrives within `READ_TIMEOUT_S` the
    gate yields None, so that its consumer can show that it is not stalled.
    """

    def __init__(
        self,
        camera: Camera,
        frame_limit: int | None,
        part_settings: PartSettings,
        flat_field: FlatField | None,
        detects_frozen_frames: bool = False,
    ) -> None:
        self._camera = camera
        self._remaining_frame_count = frame_limit or math.inf
        self._flat_field = flat_field
        self._frozen_frames = FrozenFrameDetector() if detects_frozen_frames else None
        self._matched_items: deque[StreamItem] = deque()
        self._no_frame_reason: str | None = EMPTY_SOURCE_MESSAGE
        self.part_ids = PartIdMatcher(part_settings, camera.read)
        self.signals: deque[StreamSignal] = deque()
        self.is_paused = False
        self.is_journal_failed = False
        self.is_stopped = False
        self.archive_has_capacity: threading.Event | None = None
        """While it is cleared the gate blocks, so that the source waits or overflows as with slow inspection."""

    def __iter__(self) -> Iterator[StreamItem | None]:
        while self._is_open:
            if cause := self._hold_cause:
                yield from self._iter_hold_items(cause)
            elif self._wait_for_archive():
                item = self._read_item()
                if self._frozen_frames and isinstance(item, Frame) and self._frozen_frames.add_image(item.image):
                    yield from _iter_frozen_items(item, self._frozen_frames.repeat_count)
                    continue
                item = self._apply_flat_field(item)
                self._track_readability(item)
                yield item

    @property
    def no_frame_reason(self) -> str | None:
        """Why the source had no usable frame. None if it had one, or has not reached its end or the frame limit."""
        return self._no_frame_reason if self._remaining_frame_count <= 0 else None

    @property
    def _is_open(self) -> bool:
        return self._remaining_frame_count > 0 and not self.is_stopped

    @property
    def _hold_cause(self) -> str | None:
        if self.is_paused:
            return "paused"
        return "journal" if self.is_journal_failed else None

    def _is_holding(self, cause: str) -> bool:
        return self._is_open and self._hold_cause == cause

    def _wait_for_archive(self) -> bool:
        """Return whether the image archive has capacity, waiting for at most `READ_TIMEOUT_S`."""
        event = self.archive_has_capacity
        return not event or event.is_set() or event.wait(READ_TIMEOUT_S)

    def _read_item(self) -> StreamItem | None:
        if self.signals:
            return self._take_signal()
        if not self._matched_items:
            try:
                self._matched_items += self.part_ids.read_items(READ_TIMEOUT_S)
            except EOFError:
                self._remaining_frame_count = 0
        item = self._matched_items.popleft() if self._matched_items else None
        if isinstance(item, FrameLoss) and (item.count or 0) > self._remaining_frame_count:
            item = replace(item, count=int(self._remaining_frame_count))
        self._remaining_frame_count -= count_frames(item)
        return item

    def _take_signal(self) -> StreamSignal:
        """Return the next signal. After a changeover, the source delivers grey or colour as the new recipe needs."""
        signal = self.signals.popleft()
        if isinstance(signal, Changeover):
            set_colour_mode(self._camera, signal.inspector.recipe.settings.input)
        return signal

    def _track_readability(self, item: StreamItem | None) -> None:
        if isinstance(item, Frame):
            self._no_frame_reason = None
        elif isinstance(item, FrameLoss) and item.count and self._no_frame_reason == EMPTY_SOURCE_MESSAGE:
            self._no_frame_reason = item.detail or item.cause

    def _apply_flat_field(self, item: StreamItem | None) -> StreamItem | None:
        if not (self._flat_field and isinstance(item, Frame)):
            return item
        correct_image = self._flat_field.correct_image
        if load_original := item.load_colour_image:
            item = replace(item, load_colour_image=lambda: correct_image(load_original()))
        try:
            return replace(item, image=correct_image(item.image))
        except InputError as error:
            return _convert_to_loss(item, "unreadable", str(error))

    def _iter_hold_items(self, cause: str) -> Iterator[StreamItem | None]:
        """Yield the stream during one hold: a gap at once, and then one per `GAP_INTERVAL_S` of dropped frames."""
        yield FrameLoss(count=0, cause=cause, detail=HOLD_MESSAGES[cause])
        if cause == "paused":
            yield AlarmSignal(kind=cause, active=True, message=HOLD_MESSAGES[cause])
        while self._is_holding(cause):
            if self._camera.supports_backpressure:
                yield from self._poll_signals()
            else:
                yield from self._drop_frames(cause)
        if cause == "paused" and not self.is_paused:
            yield AlarmSignal(kind=cause, active=False, message=RESUMED_MESSAGE)

    def _poll_signals(self) -> Iterator[StreamItem | None]:
        time.sleep(HOLD_POLL_INTERVAL_S)
        yield from self.part_ids.expire_announcements(time.monotonic())
        yield self._take_signal() if self.signals else None

    def _drop_frames(self, cause: str) -> Iterator[StreamItem | None]:
        """Merge dropped frames into one loss, until `GAP_INTERVAL_S` passes or an item needs its own report."""
        dropped_count = 0
        started_s = time.monotonic()
        unmerged_item: StreamItem | None = None
        while unmerged_item is None and self._is_holding(cause) and time.monotonic() - started_s < GAP_INTERVAL_S:
            item = self._read_item()
            self._track_readability(item)
            if isinstance(item, Frame) and item.part_id:
                unmerged_item = _convert_to_loss(item, cause, HOLD_MESSAGES[cause])
            elif count_frames(item) and not (isinstance(item, FrameLoss) and item.part_id):
                dropped_count += count_frames(item)
            else:
                unmerged_item = item
        if dropped_count:
            yield FrameLoss(count=dropped_count, cause=cause, detail=HOLD_MESSAGES[cause], arrived_s=started_s)
        yield unmerged_item


def _iter_frozen_items(frame: Frame, repeat_count: int) -> Iterator[StreamItem]:
    """Yield the loss of a repeated `frame`, and the alarm after the first repeat. The next inspected band clears it."""
    message = CAUSE_MESSAGES["frozen"]
    yield _convert_to_loss(frame, "frozen", message)
    if repeat_count == 1:
        yield AlarmSignal(kind="frozen", active=True, message=message)


def _convert_to_loss(frame: Frame, cause: str, detail: str) -> FrameLoss:
    return FrameLoss(
        count=1, cause=cause, detail=detail, source=frame.source, arrived_s=frame.arrived_s, part_id=frame.part_id
    )
