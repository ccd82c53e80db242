"""Batches of small frames."""

import pytest

from flawline.core.frames import Frame, FrameLoss
from flawline.daemon.pipeline import camera_pipeline, router, tasks
from flawline.daemon.pipeline.signals import Changeover
from flawline.inspection.inspector import Inspector
from tests.support.events import filter_events, strip_time_and_seq
from tests.support.images import make_part_image
from tests.support.pipeline import make_inspector, run_pipeline


def run_mixed_stream(data_dir, mode):
    """Return the events of a stream with a dark frame, a loss and a changeover, whose clusters are refitted."""
    data_dir.mkdir()
    items = [Frame(make_part_image(seed % 8, seed)) for seed in range(48)]
    items[7] = Frame(0 * make_part_image())
    items[19] = FrameLoss(1, "missing")
    items[40] = Changeover(make_inspector(data_dir, "other"))
    clustering = {"batch": 20, "sweep_rows": 0, "batch_rows": 600}
    return strip_time_and_seq(run_pipeline(data_dir, items, mode=mode, clustering=clustering).events)


@pytest.mark.parametrize("mode", ["area", "line"])
def test_batches_give_the_same_events_as_single_bands(tmp_path, monkeypatch, mode):
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "BATCH_PIXELS", 1)
        patch.setattr(camera_pipeline, "MAX_PENDING_WEIGHT", 1)  # one band in each commit
        expected_events = run_mixed_stream(tmp_path / "single", mode)
    assert len(filter_events(expected_events, "cluster")) > 1

    batch_sizes = []
    inspect_bands = Inspector.inspect_bands
    fetch_results = camera_pipeline.CameraPipeline.fetch_results

    def record_batch_size(inspector, bands, stopwatch):
        batch_sizes.append(len(bands))
        return inspect_bands(inspector, bands, stopwatch)

    def fetch_after_full_batch(pipeline):
        if batch_sizes:
            fetch_results(pipeline)

    monkeypatch.setattr(tasks, "BATCH_PIXELS", 10**6)
    monkeypatch.setattr(router, "IDLE_TASK_INTERVAL_S", 60)  # an idle task would end a batch
    monkeypatch.setattr(Inspector, "inspect_bands", record_batch_size)
    monkeypatch.setattr(camera_pipeline.CameraPipeline, "fetch_results", fetch_after_full_batch)
    assert run_mixed_stream(tmp_path / "batched", mode) == expected_events
    assert batch_sizes[0] > 1
