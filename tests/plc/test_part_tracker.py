"""How events become one verdict for each part, on a simulated clock."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flawline.plc.part_tracker import PartTracker
from flawline.plc.settings import BridgeSettings
from flawline.protocol.events import GapEvent, PartEvent

ONE_CAMERA = ["top"]
TWO_CAMERAS = ["top", "side"]
ANNOUNCING_PLC = BridgeSettings(writes=frozenset({"part", "ack"}))
READ_ONLY_PLC = BridgeSettings()
CAMERA_RESULTS = st.sampled_from(["ok", "ok", "reject", "uninspected", "missing"])


def make_event(camera, arrival_s, verdict, part_id=None, frame=0):
    """Return a part event or, if `verdict` is None, the gap for a missed trigger."""
    time = datetime.fromtimestamp(arrival_s, UTC)
    fields = {"seq": 1, "time": time, "camera": camera, "recipe": "", "part_id": part_id}
    if verdict is None:
        return GapEvent(**fields, first_frame=frame, count=0, cause="no_frame")
    return PartEvent(**fields, frame=frame, source="", verdict=verdict)


@pytest.mark.parametrize("id_source", ["plc", "counter", "none"])
@given(st.lists(st.tuples(CAMERA_RESULTS, CAMERA_RESULTS), max_size=30))
def test_tracker_never_assigns_verdict_to_wrong_part_when_cameras_miss_triggers(id_source, results_by_part):
    tracker = PartTracker(ANNOUNCING_PLC if id_source == "plc" else READ_ONLY_PLC)
    actual = []
    expected = []
    for index, results in enumerate(results_by_part):
        now_s = 100 + index / 20
        part_id = str(index)
        if id_source == "plc":
            tracker.register_part(part_id, now_s)
        for camera, result in zip(TWO_CAMERAS, results, strict=True):
            if result != "missing":
                event = make_event(camera, now_s + 0.005, result, None if id_source == "none" else part_id, index)
                tracker.add_event(event, TWO_CAMERAS, now_s + 0.01)
        actual += tracker.pop_completed(TWO_CAMERAS, now_s + 0.01)
        if id_source == "plc" or set(results) != {"missing"}:
            verdict = "reject" if "reject" in results else "ok" if set(results) == {"ok"} else "uninspected"
            expected.append(("" if id_source == "none" and results[0] == "missing" else part_id, verdict))
    actual += tracker.pop_completed(TWO_CAMERAS, 200)
    assert actual == expected


def test_tracker_does_not_apply_late_event_to_next_part_with_same_id():
    tracker = PartTracker(ANNOUNCING_PLC)
    tracker.register_part("1", 100)
    assert list(tracker.pop_completed(ONE_CAMERA, 100.4)) == []
    assert list(tracker.pop_completed(ONE_CAMERA, 100.6)) == [("1", "uninspected")]
    tracker.register_part("1", 100.7)
    tracker.add_event(make_event("top", 100.01, "ok", "1"), ONE_CAMERA, 100.8)
    assert list(tracker.pop_completed(ONE_CAMERA, 100.8)) == []
    tracker.add_event(make_event("top", 100.7, None, "1"), ONE_CAMERA, 100.9)
    assert list(tracker.pop_completed(ONE_CAMERA, 100.9)) == [("1", "uninspected")]


def test_tracker_reports_no_ok_for_parts_that_closely_follow_a_failed_announcement():
    tracker = PartTracker(ANNOUNCING_PLC)
    starts_s = {"before": 99.99, "failed": 100, "queued": 100.1, "next": 100.26, "later": 100.6}
    completed = []
    for part_ids in (["before", "failed", "queued"], ["next"], ["later"]):
        for part_id in part_ids:
            tracker.register_part(part_id, starts_s[part_id])
        if "failed" in part_ids:
            tracker.record_failed_announcement("failed", 100.25)
        for part_id in part_ids:
            arrival_s = starts_s[part_id] + 0.005
            tracker.add_event(make_event("top", arrival_s, "ok", part_id), ONE_CAMERA, arrival_s + 0.3)
        completed += tracker.pop_completed(ONE_CAMERA, arrival_s + 0.3)
    assert [part_id for part_id, verdict in completed if verdict == "ok"] == ["before", "later"]
    assert len(completed) == len(starts_s)


def test_tracker_reports_ok_as_uninspected_after_deadline():
    tracker = PartTracker(READ_ONLY_PLC)
    tracker.add_event(make_event("top", 100, "ok", frame=7), ONE_CAMERA, 100.6)
    assert list(tracker.pop_completed(ONE_CAMERA, 100.6)) == [("7", "uninspected")]


def test_tracker_reports_no_ok_when_camera_counters_differ():
    tracker = PartTracker(READ_ONLY_PLC)
    completed = []
    for index in range(20):
        now_s = 100 + index / 20
        for camera, count in zip(TWO_CAMERAS, (index + 1, index), strict=True):
            tracker.add_event(make_event(camera, now_s, "ok", str(count)), TWO_CAMERAS, now_s)
        completed += tracker.pop_completed(TWO_CAMERAS, now_s)
    completed += tracker.pop_completed(TWO_CAMERAS, 200)
    assert {verdict for _, verdict in completed} == {"uninspected"}
