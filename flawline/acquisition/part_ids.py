"""Assigning part ids to frames, from the PLC's announcements or from the camera's trigger counter."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import median, quantiles
from typing import Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from flawline.acquisition.calibration import ChunkFeatureName
from flawline.common.errors import InputError
from flawline.common.settings import Settings
from flawline.core.frames import Frame, FrameLoss, StreamItem, count_frames

Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=60_000)]
MAX_PENDING_PARTS = 1000
DELAY_HISTORY_LENGTH = 20
DELAY_MARGIN_FACTOR = 1.25
DELAY_MARGIN_S = 0.005
"""A delay is usual if it is between the quartiles of the recent ones, widened by this factor and then by this time."""
HOLD_MARGIN_S = 0.1
"""A frame that may be late is held for the longest recent delay plus this time, or until its window ends."""
MIN_USUAL_INTERVAL_FRACTION = 0.75
"""A part that follows sooner, relative to the recent median, cuts its predecessor's window short."""
POLL_INTERVAL_S = 0.005
NO_FRAME_CAUSE = "no_frame"


class PartSettings(Settings, frozen=True):
    """The `[parts]` table."""

    earliest_ms: Milliseconds = 0.0
    latest_ms: Milliseconds = 250.0
    """A part's frame arrives between `earliest_ms` and `latest_ms` after its announcement."""
    counter: ChunkFeatureName | None = None
    """The chunk with the camera's trigger count. If set, that count is the id and announcements are ignored."""

    def __post_init__(self) -> None:
        if self.earliest_ms >= self.latest_ms:
            raise ValueError(f"`earliest_ms` ({self.earliest_ms:g}) must be less than `latest_ms` ({self.latest_ms:g})")


class _Announcement(NamedTuple):
    window_start_s: float
    part_id: str

    def to_loss(self, detail: str) -> FrameLoss:
        return FrameLoss(
            count=0, cause=NO_FRAME_CAUSE, detail=detail, arrived_s=self.window_start_s, part_id=self.part_id
        )


class PartIdMatcher:
    """Assigns part ids to the frames of one camera.

    Each announced part has a match window, which takes one frame. It ends at `latest_ms`, or when the next part's
    window starts. Frames are matched by time and never by order, so a missed trigger shifts no id.

    After a window without a frame, the next frame may be the late one. It is therefore held, and gets no id if a second
    frame follows in its window or if its timing also fits the earlier part. That repeats until every missing frame has
    arrived, or until one frame passes, which shows that the triggers were missed.
    """

    def __init__(self, settings: PartSettings, read_item: Callable[[float], StreamItem | None]) -> None:
        self._settings = settings
        self._read_item = read_item
        self._window_s = (settings.latest_ms - settings.earliest_ms) / 1000
        self._pending: deque[_Announcement] = deque()
        self._recent_delays_s: deque[float] = deque(maxlen=DELAY_HISTORY_LENGTH)
        self._recent_starts_s: deque[float] = deque(maxlen=DELAY_HISTORY_LENGTH)
        self._lookahead: deque[StreamItem] = deque()
        self._missing_frame_count = 0  # frames of earlier parts that may still arrive
        self._last_unmatched_start_s = -math.inf
        self._last_trigger_count: int | None = None

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING_PARTS

    def add_announcement(self, part_id: str) -> None:
        """Open a match window for `part_id`. Any thread may call this."""
        if not self._settings.counter:
            self._pending.append(_Announcement(time.monotonic() + self._settings.earliest_ms / 1000, part_id))

    def read_items(self, timeout_s: float) -> Iterator[StreamItem]:
        """Yield a `FrameLoss` for each part that got no frame, then the camera's next item if one arrives in time."""
        start_s = time.monotonic()
        item = self._lookahead.popleft() if self._lookahead else self._read_item(timeout_s)
        if isinstance(item, Frame):
            if self._pending:
                yield from self.expire_announcements(item.arrived_s)
            if self._settings.counter and item.counter_value is not None:
                yield from self._iter_ignored_triggers(item.counter_value, item.arrived_s)
            if part_id := self._match_part_id(item):
                item = replace(item, part_id=part_id)
        if item:
            yield item
        elif self._pending:
            yield from self.expire_announcements(start_s)

    def expire_announcements(self, now_s: float) -> Iterator[FrameLoss]:
        """Yield a loss for each window that ended by `now_s`. Every frame from before `now_s` must have been read."""
        while self._pending and self._get_window_end_s() <= now_s:
            yield self._pop_unmatched_part("no frame arrived in this part's match window")

    def _pop_announcement(self) -> _Announcement:
        self._recent_starts_s.append(self._pending[0].window_start_s)
        return self._pending.popleft()

    def _pop_unmatched_part(self, detail: str) -> FrameLoss:
        announcement = self._pop_announcement()
        self._missing_frame_count += 1
        self._last_unmatched_start_s = announcement.window_start_s
        return announcement.to_loss(detail)

    def _iter_ignored_triggers(self, trigger_count: int, arrived_s: float) -> Iterator[FrameLoss]:
        """Yield a loss for each trigger that was counted but gave no frame. A very large jump is a counter reset."""
        last_count = self._last_trigger_count
        self._last_trigger_count = trigger_count
        if last_count is None or trigger_count - last_count > MAX_PENDING_PARTS:
            return
        for count in range(last_count + 1, trigger_count):
            detail = "no frame arrived for this trigger"
            yield FrameLoss(count=0, cause=NO_FRAME_CAUSE, detail=detail, arrived_s=arrived_s, part_id=str(count))

    def _get_window_end_s(self) -> float:
        """Return the end of the oldest pending part's window."""
        end_s = self._pending[0].window_start_s + self._window_s
        return min(end_s, self._pending[1].window_start_s) if len(self._pending) > 1 else end_s

    def _match_part_id(self, frame: Frame) -> str | None:
        if self._settings.counter:
            return None if frame.counter_value is None else str(frame.counter_value)
        if not self._pending:
            self._missing_frame_count = max(self._missing_frame_count - 1, 0)
            return None
        if frame.arrived_s < self._pending[0].window_start_s:
            return None
        if self._missing_frame_count and (ambiguity := self._find_ambiguity(frame)):
            self._lookahead.appendleft(self._pop_unmatched_part(ambiguity))
            self._missing_frame_count -= 1
            return None
        announcement = self._pop_announcement()
        self._recent_delays_s.append(frame.arrived_s - announcement.window_start_s)
        self._missing_frame_count = 0
        return announcement.part_id

    def _find_ambiguity(self, frame: Frame) -> str | None:
        """Hold `frame`, and return why it may belong to an earlier part than the oldest pending one, or None."""
        delays_s = self._recent_delays_s
        hold_end_s = frame.arrived_s + max(delays_s, default=self._window_s) + HOLD_MARGIN_S
        next_arrival_s = self._wait_for_next_arrival(hold_end_s)
        window_start_s = self._pending[0].window_start_s
        window_end_s = self._get_window_end_s()
        if next_arrival_s < window_end_s:
            return "several frames arrived in this part's match window"
        if not delays_s:
            return None
        low_delay_s, median_delay_s, high_delay_s = quantiles(delays_s, method="inclusive")
        if frame.arrived_s - self._last_unmatched_start_s <= median_delay_s * DELAY_MARGIN_FACTOR:
            return "the frame's delay also fits the previous part; check `earliest_ms`"
        usual_interval_s = median(end_s - start_s for start_s, end_s in pairwise(self._recent_starts_s))
        min_end_s = max(
            max(frame.arrived_s, window_start_s + median_delay_s) + DELAY_MARGIN_S,
            min(window_start_s + MIN_USUAL_INTERVAL_FRACTION * min(usual_interval_s, self._window_s), hold_end_s),
        )
        if window_end_s < min_end_s:
            return "the match window ended too soon to rule out a second frame; check `earliest_ms`"
        delay_s = frame.arrived_s - window_start_s
        min_usual_delay_s = low_delay_s / DELAY_MARGIN_FACTOR - DELAY_MARGIN_S
        max_usual_delay_s = high_delay_s * DELAY_MARGIN_FACTOR + DELAY_MARGIN_S
        if window_end_s < hold_end_s and not min_usual_delay_s <= delay_s <= max_usual_delay_s:
            delays_s.append(delay_s)  # a changeover can cause both an empty window and a lasting change of the delay
            return "the frame has an unusual delay, and an earlier part's frame is missing"
        return None

    def _wait_for_next_arrival(self, deadline_s: float) -> float:
        """Return when the next frame, even a lost one, arrived; infinity at `deadline_s` or the window's end."""
        while True:
            for item in self._lookahead:
                if isinstance(item, Frame | FrameLoss) and count_frames(item):
                    return item.arrived_s
            remaining_s = min(deadline_s, self._get_window_end_s()) - time.monotonic()
            try:
                next_item = self._read_item(min(max(remaining_s, 0), POLL_INTERVAL_S))
            except EOFError:
                return math.inf
            if next_item:
                self._lookahead.append(next_item)
            elif remaining_s <= 0:
                return math.inf


def announce_part(part_id: str, matchers: Sequence[PartIdMatcher]) -> None:
    """Announce `part_id` to all of `matchers`, or raise `InputError` and announce it to none."""
    if any(matcher.is_full for matcher in matchers):
        raise InputError(
            f"part {part_id}: {MAX_PENDING_PARTS:,} parts already wait for their frames, which is the limit; "
            "announce more slowly"
        )
    for matcher in matchers:
        matcher.add_announcement(part_id)
