"""Combines the events of all cameras into one verdict for each part, in the order of the parts."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from flawline.plc.settings import BridgeSettings
from flawline.protocol.events import GapEvent, PartEvent, Verdict

CLOCK_TOLERANCE_S = 0.002
"""Wall-clock readings in two processes can be out of order by this much."""
COMPLETED_HISTORY_SIZE = 256
ID_MODE_TIMEOUT_S = 60.0
"""For this long after a frame with a part id, a frame without one does not count as a part."""
STRAY_FRAME_TIMEOUT_S = 0.25
"""For this long after a failed announcement, the daemon may give that part's frame the id of a later part."""


@dataclass
class _PendingPart:
    """A part whose frames arrive at `start_s` (Unix time) or later."""

    id: str
    start_s: float
    may_have_stray_frame: bool = False
    verdicts_by_camera: dict[str, Verdict] = field(default_factory=dict)


class PartTracker:
    """Matches events to parts: by part id where ids are in use, otherwise by arrival time. Times are Unix time."""

    def __init__(self, settings: BridgeSettings) -> None:
        self._deadline_s = settings.deadline_ms / 1000
        self._skew_s = settings.skew_ms / 1000
        self._plc_announces_parts = "part" in settings.writes
        self._last_id_s = -math.inf
        self._last_failure_s = -math.inf
        self._pending: deque[_PendingPart] = deque()
        self._completed: deque[tuple[str, float]] = deque(maxlen=COMPLETED_HISTORY_SIZE)

    def register_part(self, part_id: str, now_s: float) -> None:
        """Expect frames for a part that the PLC has just announced."""
        may_have_stray_frame = now_s - self._last_failure_s < STRAY_FRAME_TIMEOUT_S
        self._pending.append(_PendingPart(part_id, now_s - CLOCK_TOLERANCE_S, may_have_stray_frame))

    def record_failed_announcement(self, part_id: str, now_s: float) -> None:
        """Distrust the frames of `part_id`, which the daemon did not confirm, and of the parts that closely follow."""
        self._last_failure_s = now_s
        for part in reversed(self._pending):
            part.may_have_stray_frame = True
            if part.id == part_id:
                break

    def add_event(self, event: PartEvent | GapEvent, cameras: Sequence[str], now_s: float) -> None:
        """Record one camera's verdict. A gap, a distrusted frame or an event past the deadline is `uninspected`."""
        if event.part_id:
            self._last_id_s = now_s
        if self._plc_announces_parts:
            part = self._match_announced_id(event)
        elif now_s - self._last_id_s < ID_MODE_TIMEOUT_S:
            part = self._match_counter_id(event)
        else:
            part = self._match_arrival_time(event, cameras)
        if part:
            is_invalid = part.may_have_stray_frame or now_s - part.start_s > self._deadline_s
            verdict: Verdict = "uninspected" if is_invalid or isinstance(event, GapEvent) else event.verdict
            part.verdicts_by_camera[event.camera] = verdict

    def pop_completed(self, cameras: Sequence[str], now_s: float) -> Iterator[tuple[str, Verdict]]:
        """Yield the id and verdict of each leading part that all `cameras` have reported, or that has timed out."""
        while self._pending:
            part = self._pending[0]
            verdicts = {part.verdicts_by_camera.get(camera) for camera in cameras} or {None}
            if None in verdicts and abs(now_s - part.start_s) <= self._deadline_s:
                return
            self._pending.popleft()
            self._completed.append((part.id, now_s))
            yield part.id, _combine_verdicts(verdicts)

    def _match_announced_id(self, event: PartEvent | GapEvent) -> _PendingPart | None:
        """Return the last part with the event's id that was announced before its frame: a PLC may reuse ids."""
        arrival_s = event.time.timestamp()
        for part in reversed(self._pending):
            if part.id == event.part_id and arrival_s >= part.start_s:
                return part
        return None

    def _match_counter_id(self, event: PartEvent | GapEvent) -> _PendingPart | None:
        """Return the part with the event's trigger count, creating it if that count is new.

        Counters wrap and can lose synchronization, so the frame's arrival time must match too.
        """
        arrival_s = event.time.timestamp()
        for part in self._pending:
            if part.id == event.part_id:
                is_match = isinstance(event, GapEvent) or abs(arrival_s - part.start_s) <= self._skew_s
                return part if is_match else None
        is_completed = any(
            part_id == event.part_id and arrival_s <= completed_s + self._deadline_s
            for part_id, completed_s in self._completed
        )
        if is_completed or not event.part_id:
            return None
        self._pending.append(_PendingPart(id=event.part_id, start_s=arrival_s))
        return self._pending[-1]

    def _match_arrival_time(self, event: PartEvent | GapEvent, cameras: Sequence[str]) -> _PendingPart | None:
        """Return the part within `skew_ms` of the event, or a new one. Its id is the first camera's frame number."""
        if isinstance(event, GapEvent):
            return None
        arrival_s = event.time.timestamp()
        for part in self._pending:
            if abs(arrival_s - part.start_s) <= self._skew_s and event.camera not in part.verdicts_by_camera:
                break
        else:
            part = _PendingPart(id="", start_s=arrival_s)
            self._pending.append(part)
        if event.camera in cameras[:1]:
            part.id = str(event.frame)
        return part


def _combine_verdicts(verdicts: Collection[Verdict | None]) -> Verdict:
    """Return `reject` if any camera rejects, `ok` if all pass, otherwise `uninspected`. None is a missing verdict."""
    if "reject" in verdicts:
        return "reject"
    return "ok" if all(verdict == "ok" for verdict in verdicts) else "uninspected"
