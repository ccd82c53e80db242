import time
from contextlib import closing

import pytest

from flawline.clustering.stream import StreamClusterer
from flawline.common.errors import InputError
from flawline.core.frames import ClusterNaming, Frame, FrameLoss, LabelCorrection
from flawline.daemon.pipeline.signals import PendingAction
from flawline.journal.reader import JournalReader
from flawline.production.quality_monitor import QualityMonitor
from tests.support.events import filter_events
from tests.support.images import make_part_image, make_texture
from tests.support.pipeline import run_pipeline


def make_dark_frame():
    return Frame(0 * make_part_image())


def test_band_emits_alarm_then_defects_then_part(tmp_path):
    frames = [make_dark_frame(), make_dark_frame(), Frame(make_part_image(2))]
    events = run_pipeline(tmp_path, frames).events
    assert [event["type"] for event in events] == ["alarm", "part", "part", "alarm", "defect", "defect", "part"]
    assert [alarm["active"] for alarm in filter_events(events, "alarm")] == [True, False]


def test_loss_emits_uninspected_parts_in_area_mode(tmp_path):
    gap, *parts = run_pipeline(tmp_path, [FrameLoss(2, "missing")]).events
    assert (gap["count"], gap["first_row"]) == (2, None)
    assert [(part["frame"], part["verdict"]) for part in parts] == [(0, "uninspected"), (1, "uninspected")]


def test_loss_emits_gap_with_rows_and_millimetres_in_line_mode(tmp_path):
    items = [Frame(make_texture(100)), FrameLoss(2, "missing")]
    (gap,) = run_pipeline(tmp_path, items, mode="line", calibration={"mm_per_px": 0.5, "mm_per_row": 0.5}).events
    assert (gap["first_row"], gap["rows"], gap["along_mm"], gap["length_mm"]) == (100, 200, 50, 100)


def test_frame_in_several_uninspected_bands_is_counted_once(tmp_path):
    run = run_pipeline(tmp_path, [Frame(0 * make_texture(1024))], mode="line")
    assert len(filter_events(run.events, "gap")) > 1
    assert run.pipeline.get_status().counters.uninspected_frames == 1


def test_clusters_refer_to_defect_seqs_when_other_events_interleave(tmp_path):
    frames = []
    for seed in range(6):
        frames += [make_dark_frame(), Frame(make_part_image(7, seed))]
    run = run_pipeline(tmp_path, frames, clustering={"batch": 10, "sweep_rows": 0})
    topics = " ".join(event["type"] for event in run.events)
    assert "defect cluster defect" in topics
    references = sorted(run.pipeline.state.cluster_state.samples.references.tolist())
    defect_seqs = [defect["seq"] for defect in filter_events(run.events, "defect")]
    assert len(references) >= 20
    assert references == defect_seqs[: len(references)]


def test_action_is_committed_with_its_journal_state(tmp_path):
    pending = PendingAction(LabelCorrection(1, "hole"), journal_state={"key": b"value"})
    (event,) = run_pipeline(tmp_path, [pending]).events
    assert (event["type"], event["label"]) == ("correction", "hole")
    assert pending.committed.result(timeout=0) is None
    with closing(JournalReader(tmp_path)) as journal:
        assert journal.read_state("key") == {"": b"value"}


def test_invalid_action_fails_its_future_and_emits_nothing(tmp_path):
    pending = PendingAction(ClusterNaming(3, "hole"))
    assert run_pipeline(tmp_path, [pending]).events == []
    with pytest.raises(InputError, match="cluster 3"):
        pending.committed.result(timeout=0)


@pytest.mark.parametrize(
    ("owner", "method_name", "expected_stage", "other_stage"),
    [
        (QualityMonitor, "apply_rules", "reporting", "clustering"),
        (QualityMonitor, "serialize_state", "reporting", "clustering"),
        (StreamClusterer, "predict_clusters", "clustering", "reporting"),
    ],
)
def test_stage_metric_separates_clustering_from_reporting(
    tmp_path, monkeypatch, owner, method_name, expected_stage, other_stage
):
    clock_offset_s = 0
    original_clock = time.perf_counter
    original_method = getattr(owner, method_name)

    def call_with_delay(*arguments):
        nonlocal clock_offset_s
        clock_offset_s += 1000
        return original_method(*arguments)

    monkeypatch.setattr(time, "perf_counter", lambda: original_clock() + clock_offset_s)
    monkeypatch.setattr(owner, method_name, call_with_delay)
    stage_seconds = run_pipeline(tmp_path, [Frame(make_part_image())]).pipeline.get_metrics().stage_seconds
    assert stage_seconds[expected_stage] >= 1000 > stage_seconds[other_stage]
