"""Matching frames to announced parts, on a simulated clock."""

from collections import deque

import numpy as np
import pytest

from flawline.acquisition import part_ids
from flawline.acquisition.part_ids import PartIdMatcher, PartSettings
from flawline.core.frames import Frame, FrameLoss

INTERVAL_MS = 50
DELAY_MS = 10


class SimulatedLine:
    """A clock and a camera. Time passes only while the camera is read, and announcements are made as it passes."""

    def __init__(self, announcements_ms, items, settings):
        self.matcher = PartIdMatcher(settings, self._read_item)
        self._now_s = 0
        self._announcements = deque(enumerate(announcements_ms))
        self._items = deque(sorted(items, key=lambda item: item.arrived_s))

    def monotonic(self):
        return self._now_s

    def _read_item(self, timeout_s):
        has_item = self._items and self._items[0].arrived_s <= self._now_s + timeout_s
        end_s = max(self._items[0].arrived_s, self._now_s) if has_item else self._now_s + max(timeout_s, 1e-6)
        while self._announcements and self._announcements[0][1] / 1000 <= end_s:
            index, time_ms = self._announcements.popleft()
            self._now_s = time_ms / 1000
            self.matcher.add_announcement(str(index))
        self._now_s = end_s
        return self._items.popleft() if has_item else None


def make_frame(name, arrival_ms, counter_value=None):
    return Frame(np.zeros((1, 1), np.uint8), str(name), arrival_ms / 1000, counter_value)


@pytest.fixture
def read_stream(monkeypatch):
    """Return a function that announces the parts 0, 1 and so on at the given times, and returns the matcher's items."""

    def read_items(announcements_ms, items, **settings):
        line = SimulatedLine(announcements_ms, items, PartSettings(**settings))
        monkeypatch.setattr(part_ids, "time", line)
        matched_items = []
        while line.monotonic() < 3:
            matched_items += line.matcher.read_items(0.05)
        return matched_items

    return read_items


@pytest.fixture
def find_unmatched_parts(read_stream):
    """Return a function that takes each part's announcement and arrival time, and returns the parts without a frame.

    An arrival of None is a missed trigger. It asserts that each part is reported once, and never with another's frame.
    """

    def find_parts(announcements_ms, arrivals_ms, extra_items=(), **settings):
        frames = [make_frame(index, time_ms) for index, time_ms in enumerate(arrivals_ms) if time_ms is not None]
        items = [item for item in read_stream(announcements_ms, [*frames, *extra_items], **settings) if item.part_id]
        assert [int(item.part_id) for item in items] == list(range(len(announcements_ms)))
        assert [item.source for item in items if isinstance(item, Frame) and item.source != item.part_id] == []
        return [int(item.part_id) for item in items if isinstance(item, FrameLoss)]

    return find_parts


def make_timeline(interval_ms=INTERVAL_MS, delay_ms=DELAY_MS, part_count=12):
    announcements_ms = [index * interval_ms for index in range(part_count)]
    return announcements_ms, [time_ms + delay_ms for time_ms in announcements_ms]


@pytest.mark.parametrize(("interval_ms", "delay_ms"), [(50, 10), (50, 42), (10, 2), (240, 100)])
@pytest.mark.parametrize("missed_indices", [[0], [3], [3, 4], [3, 5]])
def test_matcher_loses_only_the_parts_whose_trigger_is_missed(
    find_unmatched_parts, interval_ms, delay_ms, missed_indices
):
    announcements_ms, arrivals_ms = make_timeline(interval_ms, delay_ms)
    for index in missed_indices:
        arrivals_ms[index] = None
    assert find_unmatched_parts(announcements_ms, arrivals_ms) == missed_indices


def test_matcher_assigns_no_id_to_extra_frame(find_unmatched_parts):
    assert find_unmatched_parts(*make_timeline(), [make_frame("extra", 130)]) == []


@pytest.mark.parametrize("transfer_ms", [0.1, 4, 9])
def test_matcher_shifts_no_id_after_camera_stall_of_any_length(find_unmatched_parts, transfer_ms):
    for stall_end_ms in np.arange(200.5, 400):
        announcements_ms, arrivals_ms = make_timeline()
        arrivals_ms[3] = stall_end_ms
        for index in range(4, len(arrivals_ms)):
            arrivals_ms[index] = max(arrivals_ms[index], arrivals_ms[index - 1] + transfer_ms)
        assert max(find_unmatched_parts(announcements_ms, arrivals_ms)) <= 9


@pytest.mark.parametrize("burst_interval_ms", [1, 3, 6, 9])
def test_matcher_shifts_no_id_when_parts_are_announced_faster_than_frames_arrive(
    find_unmatched_parts, burst_interval_ms
):
    announcements_ms = [0, 50, 100, *(150 + index * burst_interval_ms for index in range(8)), 300, 350]
    arrivals_ms = [time_ms + DELAY_MS + 0.5 for time_ms in announcements_ms]
    assert max(find_unmatched_parts(announcements_ms, arrivals_ms)) <= 10


def test_matcher_shifts_no_id_when_plc_catches_up_after_camera_stall(find_unmatched_parts):
    announcements_ms = [0, 50, 100, 150, 300, 318, 336, 400, 450]
    arrivals_ms = [10, 60, 110, 310, 328, 346, 364, 410, 460]
    assert find_unmatched_parts(announcements_ms, arrivals_ms) == [3, 4, 5, 6]


def test_matcher_does_not_learn_delay_of_earlier_stall(find_unmatched_parts):
    announcements_ms, arrivals_ms = make_timeline(part_count=16)
    arrivals_ms[6] = 345
    arrivals_ms[10:13] = [585, 601, 612]
    assert find_unmatched_parts(announcements_ms, arrivals_ms) == [10, 11, 12]


def test_matcher_shifts_no_id_when_delay_grows_beyond_interval(find_unmatched_parts):
    announcements_ms, _ = make_timeline(part_count=50)
    arrivals_ms = [time_ms + 45.1 + index / 4 for index, time_ms in enumerate(announcements_ms)]
    assert find_unmatched_parts(announcements_ms, arrivals_ms) == list(range(20, 50))


def test_matcher_does_not_replace_lost_frame_with_late_frame(find_unmatched_parts):
    announcements_ms, arrivals_ms = make_timeline()
    arrivals_ms[3:5] = [209, None]
    failed_grab = FrameLoss(count=1, cause="failed_grab", arrived_s=0.211)
    assert find_unmatched_parts(announcements_ms, arrivals_ms, [failed_grab]) == [3, 4]


def test_matcher_learns_longer_delay_after_changeover(find_unmatched_parts):
    announcements_ms, arrivals_ms = make_timeline()
    arrivals_ms[3:] = [None, *(time_ms + 30 for time_ms in announcements_ms[4:])]
    assert find_unmatched_parts(announcements_ms, arrivals_ms) == [3, 4, 5]


def test_matcher_uses_arrival_time_of_queued_frames():
    frames = deque()
    matcher = PartIdMatcher(PartSettings(latest_ms=60_000), lambda _: frames.popleft())
    for part_id in "abc":
        matcher.add_announcement(part_id)
        frames.append(Frame(np.zeros((1, 1), np.uint8)))
    assert [item.part_id for _ in range(3) for item in matcher.read_items(0)] == list("abc")


@pytest.mark.parametrize(("arrival_ms", "expected"), [(19, [0]), (21, []), (29, []), (31, [0])])
def test_matcher_assigns_id_only_inside_window(find_unmatched_parts, arrival_ms, expected):
    assert find_unmatched_parts([0], [arrival_ms], earliest_ms=20, latest_ms=30) == expected


def test_matcher_reports_skipped_trigger_counts_but_not_a_reset(read_stream):
    frames = [make_frame("frame", 10 * index, count) for index, count in enumerate((7, 8, 11, 1))]
    items = read_stream([], frames, counter="ChunkCounterValue")
    assert [item.part_id for item in items] == ["7", "8", "9", "10", "11", "1"]
    assert [item.part_id for item in items if isinstance(item, FrameLoss)] == ["9", "10"]
