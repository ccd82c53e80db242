"""Part scores, the tally of combined verdicts, and the image archive."""

import math
import sqlite3
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from flawline.common.errors import InputError
from flawline.core.frames import Frame, FrameLoss, LotChange
from flawline.daemon import archiver
from flawline.daemon.archiver import ArchiveThrottle, ImageArchiver
from flawline.daemon.part_counter import PartCounter
from flawline.daemon.pipeline.part_outcome import PartOutcome
from flawline.inspection.inspector import Inspector
from flawline.inspection.overlays import OUTLINE_COLOURS, OutlinedRegion, draw_regions
from flawline.journal.image_archive import (
    ArchivedImage,
    ArchivedPart,
    ArchiveLimits,
    ImageArchiveWriter,
    read_archived_image,
)
from flawline.journal.part_tally import PART_TALLY_KEY, PartTally, decode_part_tally
from flawline.journal.reader import JournalReader
from flawline.journal.writer import JournalWriter
from flawline.production.csv_export import export_lot_csv
from flawline.production.lot_selection import LotSelection
from flawline.production.part_trace import PartTrace
from flawline.production.report import render_lot_report
from flawline.recipe.model import Recipe
from flawline.recipe.segmentation import Node, SegmentationSettings
from flawline.recipe.settings import RecipeSettings
from tests.production.test_lots import parse_csv
from tests.support.events import filter_events
from tests.support.images import make_part_image, write_images
from tests.support.processes import wait_until
from tests.support.recipes import make_detector_recipe, write_threshold_recipe

NO_LIMITS = ArchiveLimits(math.inf, math.inf, math.inf, -math.inf)


def make_outcome(seq, verdict, camera="left", part_id=None, time_s=0.0, lot=None, **fields):
    part = ArchivedPart(seq, camera, "recipe", seq, part_id, verdict, None, 0.0, time_s)
    return PartOutcome(part, lot, worst_label="dent" if verdict == "reject" else None, **fields)


def list_archived_seqs(journal):
    return [seq for seq in range(10) if read_archived_image(journal, seq)]


@pytest.fixture
def journal(tmp_path):
    JournalWriter(tmp_path, 1e9).close()
    with closing(JournalReader(tmp_path)) as reader:
        yield reader


def test_part_score_rises_with_contrast_and_crosses_zero_at_threshold():
    inspector = Inspector(make_detector_recipe())
    results = []
    for level in (80, 110, 140, 240):
        image = make_part_image(0)
        image[40:56, 40:56] = level
        results.append(inspector.inspect_image(image))
    scores = [result.part_score for result in results]
    assert scores == sorted(set(scores))
    assert [score > 0 for score in scores] == [result.verdict == "reject" for result in results]
    assert scores[1] < 0 < scores[-1]
    for severity, colour in OUTLINE_COLOURS.items():
        overlay = draw_regions(image, [OutlinedRegion(results[-1].defects[0].region, None, severity)], cause=None)
        assert {tuple(pixel) for pixel in overlay.reshape(-1, 3).tolist()} & set(OUTLINE_COLOURS.values()) == {colour}


@pytest.mark.parametrize(("sensitivity", "expected_scores"), [(0, [-10, -5, -1, 1]), (2, [-8, -3, 1, 3])])
def test_part_score_of_graph_recipe_shows_margin_below_threshold(sensitivity, expected_scores):
    nodes = (Node("bright", "hysteresis", parameters={"low": 150, "high": 200}),)
    settings = RecipeSettings(
        version=1, product="bright", sensitivity=sensitivity, segmentation=SegmentationSettings(nodes=nodes)
    )
    inspector = Inspector(Recipe(settings))
    image = make_part_image(0)
    scores = []
    for level in (100, 150, 190, 210):
        image[40:56, 40:56] = level
        scores.append(inspector.inspect_image(image).part_score)
    assert scores == expected_scores


def test_part_counter_counts_part_once_with_worst_verdict_of_all_cameras():
    counter = PartCounter(PartTally(), ["left", "right"])
    counter.add_outcomes([make_outcome(1, "ok", "left", "A"), make_outcome(2, "ok", "left", "B")], None)
    assert (counter.tally.counts, counter.tally.current_part) == ({}, [])
    counter.add_outcomes([make_outcome(3, "reject", "right", "A"), make_outcome(4, "ok", "right", "B")], None)
    assert counter.tally.counts == {"reject": 1, "ok": 1}
    assert counter.tally.reject_counts_by_label == {"dent": 1}
    assert [(reject.part_id, reject.camera) for reject in counter.tally.latest_rejects] == [("A", "right")]


@pytest.mark.parametrize(("next_id", "delay_s"), [("B", 61), ("A", 1)])
def test_part_counter_counts_part_as_uninspected_when_camera_never_reports_it(next_id, delay_s):
    counter = PartCounter(PartTally(), ["left", "right"])
    counter.add_outcomes([make_outcome(1, "ok", "left", "A"), make_outcome(2, "ok", "left", next_id, delay_s)], None)
    assert counter.tally.counts == {"uninspected": 1}


def test_part_counter_counts_only_parts_of_new_lot_after_lot_change():
    counter = PartCounter(PartTally(lot="old", counts={"ok": 5}), ["left"])
    counter.add_outcomes([make_outcome(1, "reject", lot="old"), make_outcome(2, "ok", lot="new")], "new")
    assert counter.tally.counts == {"ok": 1}


@pytest.mark.parametrize(
    ("limits", "expected_seqs"),
    [
        ({"ok_bytes": 25_000}, [0, 2, 4, 5, 6, 7]),
        ({"reject_bytes": 15_000}, [1, 3, 5, 6, 7]),
        ({"total_bytes": 35_000}, [2, 4, 6]),
        ({"min_time_s": 6}, [6, 7]),
    ],
)
def test_archive_deletes_oldest_images_beyond_each_limit_after_reopening(journal, limits, expected_seqs):
    with closing(ImageArchiveWriter(journal.data_dir, journal.id)) as writer:
        for seq in range(8):
            part = make_outcome(seq, "ok" if seq % 2 else "reject", time_s=seq).part
            writer.write_image(ArchivedImage(part, 1, 1, "image/png", bytes(10_000), []), NO_LIMITS)
    with closing(ImageArchiveWriter(journal.data_dir, journal.id)) as writer:
        while writer.prune_images(NO_LIMITS._replace(**limits)):
            pass
    assert list_archived_seqs(journal) == expected_seqs


def test_read_archived_image_ignores_images_of_another_journal(journal):
    with closing(ImageArchiveWriter(journal.data_dir, "previous")) as writer:
        writer.write_image(ArchivedImage(make_outcome(1, "ok").part, 1, 1, "image/png", b"", []), NO_LIMITS)
    assert read_archived_image(journal, 1) is None


@pytest.fixture
def disk_available(monkeypatch):
    """Return an event that the archive's writes wait for. Each queue is full with one image."""
    disk_available = threading.Event()
    write_image = ImageArchiveWriter.write_image

    def write_when_available(*arguments):
        disk_available.wait(60)
        write_image(*arguments)

    monkeypatch.setattr(ImageArchiveWriter, "write_image", write_when_available)
    for name in ("MAX_QUEUED_OK_BYTES", "MAX_QUEUED_REJECT_BYTES", "MAX_THROTTLED_BACKLOG_BYTES"):
        monkeypatch.setattr(archiver, name, 1)
    return disk_available


def open_archiver(journal):
    return closing(ImageArchiver(journal.data_dir, journal.id, lambda: NO_LIMITS, lambda: True))


def make_image_outcomes(verdicts, first_seq=0, **fields):
    image = make_part_image()
    return [make_outcome(seq, verdict, image=image, **fields) for seq, verdict in enumerate(verdicts, first_seq)]


def test_archiver_skips_ok_images_and_applies_backpressure_for_rejects_when_queues_are_full(journal, disk_available):
    with open_archiver(journal) as image_archiver:
        image_archiver.submit_parts(make_image_outcomes(["ok", "ok", "reject", "ok", "uninspected", "reject"]))
        assert image_archiver.has_capacity.is_set()
        image_archiver.submit_parts(make_image_outcomes(["reject", "reject"], first_seq=6))
        assert not image_archiver.has_capacity.is_set()
        disk_available.set()
        assert image_archiver.has_capacity.wait(60)
    assert (image_archiver.skipped_ok_count, image_archiver.skipped_reject_count) == (2, 0)
    assert list_archived_seqs(journal) == [0, 2, 4, 5, 6, 7]


def test_archiver_skips_rejects_of_untaught_recipe_without_backpressure(journal, disk_available):
    with open_archiver(journal) as image_archiver:
        image_archiver.submit_parts(make_image_outcomes(["reject"] * 6, is_taught=False))
        assert image_archiver.has_capacity.is_set()
        disk_available.set()
    assert (image_archiver.skipped_reject_count, list_archived_seqs(journal)) == (5, [0])


def test_archiver_ends_pause_when_backlog_of_rejects_grows(journal, monkeypatch):
    monkeypatch.setattr(archiver, "PIXELS_PER_S_UNDER_LOAD", 1)
    monkeypatch.setattr(archiver, "MAX_THROTTLED_BACKLOG_BYTES", 1.5 * archiver.QUEUE_ENTRY_OVERHEAD_BYTES + 20_000)
    with open_archiver(journal) as image_archiver:
        image_archiver.submit_parts(make_image_outcomes(["reject"]))
        wait_until(lambda: list_archived_seqs(journal))
        image_archiver.submit_parts(make_image_outcomes(["reject"] * 5, first_seq=1))
        wait_until(lambda: len(list_archived_seqs(journal)) >= 5)


def test_archiver_ends_backpressure_while_writes_fail_and_then_stores_queued_rejects(
    journal, disk_available, monkeypatch
):
    def fail_write(*_):
        raise sqlite3.OperationalError("database or disk is full")

    disk_available.set()
    monkeypatch.setattr(archiver, "RETRY_INTERVAL_S", 0.01)
    with open_archiver(journal) as image_archiver, monkeypatch.context() as failure:
        failure.setattr(ImageArchiveWriter, "write_image", fail_write)
        image_archiver.submit_parts(make_image_outcomes(["reject"] * 4))
        assert image_archiver.has_capacity.wait(60)
        image_archiver.submit_parts(make_image_outcomes(["reject"], first_seq=4))
        failure.undo()
        wait_until(lambda: list_archived_seqs(journal) == [0, 1, 2, 3])
    assert image_archiver.skipped_reject_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("rate", [None, 200])
def test_daemon_archives_every_reject_and_waits_or_reports_overflow_while_archive_is_blocked(
    daemon_harness, disk_available, tmp_path, rate
):
    write_threshold_recipe(tmp_path / "recipe")
    source = write_images(tmp_path / "parts", defective=make_part_image(1))
    settings = {"rate": rate, "buffer_frames": 8} if rate else {}
    with daemon_harness.run_in_background(source, recipe=str(tmp_path / "recipe"), loops=0, **settings) as daemon:
        (pipeline,) = daemon.pipelines
        wait_until(lambda: not pipeline.gate.archive_has_capacity.is_set())
        blocked_s = time.monotonic()
        wait_until(lambda: time.monotonic() - max(blocked_s, pipeline.last_progress_s) > 0.3)
        blocked_frame_count = daemon.get_status().counters.frames
        disk_available.set()
        wait_until(lambda: daemon.get_status().counters.frames > blocked_frame_count + 20)
    events = daemon_harness.read_events()
    assert {gap["cause"] for gap in filter_events(events, "gap")} == ({"overflow"} if rate else set())
    parts = filter_events(events, "part")
    assert [part["frame"] for part in parts] == list(range(len(parts)))
    with closing(JournalReader(daemon_harness.data_dir)) as journal:
        verdicts = {(part["verdict"], bool(read_archived_image(journal, part["seq"]))) for part in parts}
    assert verdicts - {("uninspected", False)} == {("reject", True)}


def test_archive_throttle_allows_twenty_megapixel_parts_per_second_under_load():
    def compute_pauses_s(part_interval_s, part_count):
        throttle = ArchiveThrottle(0)
        return [throttle.record_step(index * part_interval_s, 0.004, 1 << 20, True) for index in range(part_count)]

    assert max(compute_pauses_s(1 / 20, 1000)) < 1 / 20
    assert compute_pauses_s(0, 100)[-1] > 4


@pytest.mark.parametrize(("cpu_fraction", "expected"), [(0.02, "png"), (0.06, "jpeg"), (0.1, "subsampled_jpeg")])
def test_archive_throttle_selects_encoding_by_cpu_use(cpu_fraction, expected):
    throttle = ArchiveThrottle(0)
    for now_s in range(1, 10):
        throttle.record_step(now_s, cpu_fraction, 1 << 20, is_cpu_needed=False)
    assert throttle.select_encoding() == expected


def test_archiver_keeps_coloured_edges_of_ok_part(journal):
    image = np.full((32, 32, 3), 40, np.uint8)
    image[9:23, 9:23] = (70, 130, 200)
    with open_archiver(journal) as image_archiver:
        image_archiver.submit_parts([make_outcome(1, "ok", image=image)])
    assert np.abs(read_archived_image(journal, 1).decode_pixels().astype(int) - image).max() < 16


def test_daemon_archives_image_of_uninspected_part(daemon_harness):
    dark_image = make_part_image() // 100
    daemon_harness.run_items([Frame(dark_image, part_id="A")])
    with closing(JournalReader(daemon_harness.data_dir)) as journal:
        archived = read_archived_image(journal, PartTrace.from_part_id(journal, "A").records[0].seq)
    assert archived.part.verdict == "uninspected"
    assert np.abs(archived.decode_pixels().astype(int) - dark_image).mean() < 1


def test_archiver_counts_skipped_reject_when_archive_is_damaged(journal):
    (journal.data_dir / "images.sqlite").write_bytes(b"not a database" * 100)
    with open_archiver(journal) as image_archiver:
        image_archiver.submit_parts([make_outcome(1, "reject", image=make_part_image())])
    assert image_archiver.skipped_reject_count == 1
    with pytest.raises(InputError, match="start a new image archive"):
        read_archived_image(journal, 1)


@pytest.mark.slow
def test_daemon_archives_and_counts_parts_and_lists_verdicts_across_restart(daemon_harness):
    images = [make_part_image(1), make_part_image(0)]
    daemon_harness.run_items([LotChange("batch"), Frame(images[0], part_id="A"), Frame(images[1], part_id="B")])
    daemon_harness.run_items([FrameLoss(0, "no_frame", part_id="C"), Frame(images[1])])
    scores = [event["score"] for event in filter_events(daemon_harness.read_events(), "part")]
    assert scores[1] <= 0 <= scores[0]
    with closing(JournalReader(daemon_harness.data_dir)) as journal:
        assert decode_part_tally(journal.read_state(PART_TALLY_KEY)).counts == {"reject": 1, "ok": 2, "uninspected": 1}
        for part_id, image, severities in zip("AB", images, (["major"], []), strict=True):
            archived = read_archived_image(journal, PartTrace.from_part_id(journal, part_id).records[0].seq)
            assert [defect.severity for defect in archived.defects] == severities
            assert np.abs(archived.decode_pixels().astype(int) - image).mean() < 1
        lot = LotSelection.from_name(journal, "batch")
        rows = [row for row in parse_csv(b"".join(export_lot_csv(journal, lot))) if row["type"] == "part"]
        expected = [("A", "reject"), ("B", "ok"), ("C", "uninspected"), ("", "ok")]
        assert [(row["part_id"], row["verdict"]) for row in rows] == expected
        assert "uninspected: no_frame" in render_lot_report(journal, lot)
