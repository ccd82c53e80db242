"""Commits of crowded frames, during which the daemon already collects the next batch."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from flawline.core.frames import Frame
from flawline.daemon import commit_loop
from flawline.daemon.pipeline import camera_pipeline
from flawline.daemon.transport.publisher import EventPublisher
from flawline.journal.reader import JournalReader
from flawline.journal.writer import JournalWriter
from tests.support.daemon_harness import DaemonHarness
from tests.support.events import filter_events, strip_time_and_seq
from tests.support.recipes import write_threshold_recipe

FRAME_COUNT = 6
DEFECTS_PER_FRAME = 300


def make_crowded_frames():
    rng = np.random.default_rng(0)
    for _ in range(FRAME_COUNT):
        image = np.full((240, 320), 60, np.uint8)
        for index in range(DEFECTS_PER_FRAME):
            top, left = 16 * (index // 20) + 2, 16 * (index % 20) + 2
            image[top : top + rng.integers(4, 9), left : left + rng.integers(4, 9)] = 120
        yield Frame(image)


@pytest.mark.slow
def test_overlapped_commits_give_the_same_events_and_publish_only_journalled_ones(
    daemon_harness, tmp_path, monkeypatch
):
    write_threshold_recipe(tmp_path / "recipe", "bright")
    settings = {"recipe": str(tmp_path / "recipe")}
    with monkeypatch.context() as patch:
        patch.setattr(commit_loop, "MIN_OVERLAPPED_EVENT_COUNT", 10**9)
        reference_harness = DaemonHarness(tmp_path / "reference", daemon_harness.endpoint)
        expected_events = reference_harness.run_items(make_crowded_frames(), **settings)

    write_batch = JournalWriter.write_batch
    write_count = 0
    published_seqs = []

    def fail_every_third_write(writer, batch, before_sync):
        nonlocal write_count
        write_count += 1

        def fail_at_sync():
            before_sync()
            raise sqlite3.OperationalError("disk I/O error")

        write_batch(writer, batch, fail_at_sync if write_count % 3 == 1 else before_sync)

    def check_events(_publisher, events):
        with closing(JournalReader(daemon_harness.data_dir)) as journal:
            stored_bodies = set(journal.iter_events())
        assert all(body in stored_bodies for _, _, body in events)
        published_seqs.extend(seq for seq, _, _ in events)

    monkeypatch.setattr(camera_pipeline, "MAX_PENDING_WEIGHT", 1)  # so that the frames need several commits
    monkeypatch.setattr(JournalWriter, "write_batch", fail_every_third_write)
    monkeypatch.setattr(EventPublisher, "send_events", check_events)
    events = daemon_harness.run_items(make_crowded_frames(), **settings)

    assert len(filter_events(events, "defect")) == FRAME_COUNT * DEFECTS_PER_FRAME
    assert write_count > 2
    assert published_seqs == [event["seq"] for event in events]
    # A write that fails also puts the source on hold, which is a gap of no frames.
    events = [event for event in events if event["type"] != "gap"]
    assert strip_time_and_seq(events) == strip_time_and_seq(expected_events)
