import json
from contextlib import closing
from unittest.mock import Mock

import msgspec
import pytest
from msgspec.structs import replace

from flawline.clustering.settings import ClusterSettings
from flawline.core.frames import AlarmSignal, Frame, LotChange, StreamPosition
from flawline.daemon.pipeline import cluster_store
from flawline.daemon.pipeline.camera_state import CameraState
from flawline.daemon.pipeline.checkpoint import CameraCheckpoint, RecipeOverride, read_checkpoint
from flawline.daemon.pipeline.signals import Changeover
from flawline.journal.reader import make_clusters_key, make_state_key
from tests.support.events import filter_events
from tests.support.images import make_part_image
from tests.support.pipeline import make_camera_config, make_inspector, open_journal, run_pipeline


def open_state(journal, inspector):
    return closing(CameraState("camera", make_camera_config(), inspector, journal))


def take_snapshot(state):
    return state.take_snapshot(state.checkpoint.position, required_row_count=0, open_runs=b"")


def record_snapshot(data_dir):
    """Return the state after one part with two defects in lot A, with an active alarm."""
    run_pipeline(data_dir, [LotChange("A"), Frame(make_part_image(2)), AlarmSignal("camera", True, "lost")])
    with open_journal(data_dir) as journal, open_state(journal, make_inspector(data_dir)) as state:
        return take_snapshot(state)


def test_checkpoint_is_stored_under_format_1_keys():
    checkpoint = CameraCheckpoint(recipe_override=RecipeOverride(hash="h", path="p", configured_path="c"))
    stored = json.loads(msgspec.json.encode(checkpoint))
    assert list(stored)[:7] == ["position", "alarms", "time", "choice", "recipe", "mark", "messages"]
    assert stored["choice"] == {"hash": "h", "path": "p", "configured": "c"}


def test_read_checkpoint_returns_initial_state_for_other_camera(tmp_path):
    run_pipeline(tmp_path, [Frame(make_part_image())])
    with open_journal(tmp_path) as journal:
        assert read_checkpoint(journal, "camera").position.frame == 1
        assert read_checkpoint(journal, "other") == CameraCheckpoint()


def test_restart_reports_downtime_clears_pause_and_continues_frame_count(tmp_path):
    run_pipeline(tmp_path, [Frame(make_part_image(0)), AlarmSignal("paused", True, "paused")])
    gap, alarm, part = run_pipeline(tmp_path, [Frame(make_part_image(0))]).events
    assert (gap["cause"], gap["count"]) == ("down", None)
    assert (alarm["kind"], alarm["active"]) == ("paused", False)
    assert part["frame"] == 1


def test_restart_with_other_recipe_emits_recipe_event(tmp_path):
    (part,) = run_pipeline(tmp_path, [Frame(make_part_image(0))]).events
    events = run_pipeline(tmp_path, [], make_inspector(tmp_path, "other")).events
    (recipe_event,) = filter_events(events, "recipe")
    assert (recipe_event["previous"], recipe_event["product"]) == (part["recipe"], "other")


def test_journal_and_snapshot_hold_the_same_bytes(tmp_path):
    state = run_pipeline(tmp_path, [LotChange("A"), Frame(make_part_image(2))]).pipeline.state
    with open_journal(tmp_path) as journal:
        assert take_snapshot(state).components == {
            "clusters": journal.read_state(make_clusters_key("camera", "bright")),
            "floor": journal.read_state(make_state_key("floor", "camera")),
        }


def test_restore_snapshot_reproduces_state_in_empty_journal(tmp_path, tmp_path_factory):
    snapshot = record_snapshot(tmp_path)
    inspector = make_inspector(tmp_path)
    with open_journal(tmp_path_factory.mktemp("replay")) as journal, open_state(journal, inspector) as state:
        assert take_snapshot(state) != snapshot
        state.restore_snapshot(inspector, snapshot)
        assert take_snapshot(state) == snapshot
        assert (state.lot_statistics.name, state.checkpoint.alarms) == ("A", ["camera"])


def test_restore_snapshot_keeps_component_that_snapshot_lacks(tmp_path):
    snapshot = record_snapshot(tmp_path)
    inspector = make_inspector(tmp_path)
    with open_journal(tmp_path) as journal, open_state(journal, inspector) as state:
        state.restore_snapshot(inspector, replace(snapshot, position=StreamPosition(), components={"floor": {}}))
        assert state.lot_statistics.name is None
        assert take_snapshot(state).components["clusters"] == snapshot.components["clusters"]


def test_changeover_keeps_separate_clusters_for_each_product(tmp_path):
    items = [
        Frame(make_part_image(3)),
        Changeover(make_inspector(tmp_path, "other")),
        Frame(make_part_image(1)),
        Changeover(make_inspector(tmp_path)),
    ]
    steps = run_pipeline(tmp_path, [*items, Frame(make_part_image(0))], is_recording=True).steps
    _, bright_before, other_before, _, bright_after = (step.snapshot.components["clusters"] for step in steps)
    assert bright_after == bright_before != other_before


@pytest.mark.parametrize(("is_stale", "expected_decode_count"), [(False, 1), (True, 2)])
def test_change_recipe_reuses_preloaded_clusters_unless_stale(tmp_path, monkeypatch, is_stale, expected_decode_count):
    stored_parts = record_snapshot(tmp_path).components["clusters"]
    inspector = make_inspector(tmp_path)
    with open_journal(tmp_path) as journal, open_state(journal, make_inspector(tmp_path, "other")) as state:
        decode = Mock(wraps=cluster_store.decode_saved_stream)
        monkeypatch.setattr(cluster_store, "decode_saved_stream", decode)
        state.preload_clusters(inspector, {} if is_stale else stored_parts)
        state.change_recipe(inspector)
        assert decode.call_count == expected_decode_count
        assert state.clusterer.remaining_defect_count == ClusterSettings().batch - 2
