import time
from typing import NamedTuple

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from flawline.clustering import stream
from flawline.clustering.batch_update import process_batch
from flawline.clustering.feature_transform import FeatureSchema, FeatureSpec
from flawline.clustering.model import NO_CLUSTER
from flawline.clustering.serialization import decode_saved_stream
from flawline.clustering.settings import ClusterSettings
from flawline.clustering.stream import StreamClusterer
from flawline.common.errors import InputError
from tests.support.blobs import CENTRES, make_blob_points, make_blobs

SETTINGS = ClusterSettings(sweep_rows=0, batch_rows=1000)
SCHEMA = FeatureSchema(tuple(map(FeatureSpec, "abcdefgh")))
# 400 points of three classes, then 800 of four.
POINTS, CLASSES = map(np.concatenate, zip(make_blobs(3, 400), make_blobs(4, 800, seed=1), strict=True))


class StreamOutput(NamedTuple):
    cluster_ids: list
    changes: dict
    """By the row of the defect after which each took effect."""


def feed_points(clusterer, points, first_row=0):
    """Assign one defect per stream row."""
    output = StreamOutput(cluster_ids=[], changes={})
    for row, point in enumerate(points, first_row):
        (cluster,) = clusterer.predict_clusters(point[None])
        updates = clusterer.add_defects(point[None], [row], references=[row])
        output.cluster_ids.append(cluster)
        if updates:
            (update,) = updates
            output.changes[row] = update.change
    return output


def restart_clusterer(clusterer, saved_parts, schema=SCHEMA):
    """Add the unsaved parts to `saved_parts`, and return a new clusterer that resumes from them."""
    saved_parts.update(clusterer.take_unsaved_parts())
    saved = decode_saved_stream({name: content for name, content in saved_parts.items() if content}, schema)
    return StreamClusterer(SETTINGS, schema, saved)


def test_clusterer_applies_first_model_immediately_and_refit_one_batch_later():
    cluster_ids, changes = feed_points(StreamClusterer(SETTINGS, SCHEMA), POINTS)
    assert set(cluster_ids[:200]) == {None}
    assert None not in cluster_ids[200:]
    assert {row: change.appeared for row, change in changes.items()} == {199: [1, 2, 3], 799: [4]}
    cluster_ids = np.array(cluster_ids)
    assert set(cluster_ids[:800][CLASSES[:800] == 3]) == {NO_CLUSTER}
    stable_rows = np.r_[200:400, 800:1200]
    assert adjusted_rand_score(CLASSES[stable_rows], cluster_ids[stable_rows].astype(int)) > 0.95


def test_clusterer_output_is_unchanged_when_batch_processing_is_slow(monkeypatch):
    def process_batch_slowly(*arguments):
        time.sleep(0.03)
        return process_batch(*arguments)

    expected = feed_points(StreamClusterer(SETTINGS, SCHEMA), POINTS)
    monkeypatch.setattr(stream, "process_batch", process_batch_slowly)
    assert feed_points(StreamClusterer(SETTINGS, SCHEMA), POINTS) == expected


def test_clusterer_logs_exception_and_skips_only_the_failed_batch(monkeypatch, caplog):
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    with monkeypatch.context() as patch:
        patch.setattr(stream, "process_batch", lambda *_: 1 / 0)
        feed_points(clusterer, POINTS[:200])
    assert "ZeroDivisionError" in caplog.text
    assert feed_points(clusterer, POINTS[200:401]).cluster_ids[-1] not in (None, NO_CLUSTER)


@pytest.mark.parametrize("restart_interval", [37, 200, 799])
def test_clusterer_output_is_unchanged_by_restarts(restart_interval):
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    saved_parts = {}
    cluster_ids = []
    changes = {}
    for first_row in range(0, len(POINTS), restart_interval):
        output = feed_points(clusterer, POINTS[first_row : first_row + restart_interval], first_row)
        cluster_ids += output.cluster_ids
        changes |= output.changes
        clusterer = restart_clusterer(clusterer, saved_parts)
    assert (cluster_ids, changes) == feed_points(StreamClusterer(SETTINGS, SCHEMA), POINTS)


def test_take_unsaved_parts_returns_few_bytes_after_one_defect():
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    feed_points(clusterer, POINTS[:350])
    clusterer.take_unsaved_parts()
    feed_points(clusterer, POINTS[350:351], 350)
    assert 0 < sum(map(len, clusterer.take_unsaved_parts().values())) < 400
    assert clusterer.take_unsaved_parts() == {}


def test_clusterer_rejects_saved_state_of_newer_version():
    saved_parts = StreamClusterer(SETTINGS, SCHEMA).take_unsaved_parts()
    with pytest.raises(InputError, match="upgrade"):
        decode_saved_stream(saved_parts | {"known": b"\x09" + saved_parts["known"][1:]}, SCHEMA)


def test_clusterer_skips_sweep_within_sweep_rows_unless_batch_has_unknown_defects():
    clusterer = StreamClusterer(ClusterSettings(sweep_rows=10**6), SCHEMA)
    feed_points(clusterer, make_blob_points(3, 2000))
    assert len(clusterer.state.k_history) == 1
    assert clusterer.state.defect_count == 1800
    changes = feed_points(clusterer, make_blob_points(4, 400), 2000).changes
    assert [change.announced for change in changes.values()] == [[4]]


def test_advance_to_row_closes_partial_batch_after_batch_rows():
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    feed_points(clusterer, POINTS[:5])
    assert not clusterer.advance_to_row(5000)
    assert not clusterer.state.model

    feed_points(clusterer, POINTS[5:150], 5000)
    assert [update.change.appeared for update in clusterer.advance_to_row(5200)] == [[1, 2, 3]]

    feed_points(clusterer, make_blob_points([4], 20), 6000)
    assert not clusterer.advance_to_row(6999)
    assert [update.change.announced for update in clusterer.advance_to_row(7000)] == [[4]]


@pytest.mark.slow
def test_clusterer_neither_fades_nor_merges_named_clusters():
    clusterer = StreamClusterer(ClusterSettings(sweep_rows=0, fade_defects=1000), SCHEMA)
    feed_points(clusterer, make_blob_points(4, 400))
    cluster_ids = clusterer.state.model.predict(np.float32(CENTRES[:4])).tolist()
    names = {cluster: f"class {cluster}" for cluster in cluster_ids[1:]}
    for cluster, name in names.items():
        clusterer.set_name(cluster, name)
    # The first three classes converge on the second one's centre, and the fourth stops occurring.
    for step in range(60):
        centres = CENTRES[:3] + min(step / 40, 1) * (CENTRES[1] - CENTRES[:3])
        feed_points(clusterer, make_blob_points(3, 200, step, centres), 400 + 200 * step)
    assert {cluster: statistics.name for cluster, statistics in clusterer.state.clusters.items()} == names


def test_clusterer_preserves_ids_and_names_when_embedding_is_added_and_removed():
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    saved_parts = {}
    feed_points(clusterer, make_blob_points(3, 450))
    points, classes = make_blobs(3, 900, seed=1)
    expected_ids = clusterer.state.model.predict(np.float32(CENTRES[:3]))[classes]
    clusterer.set_name(1, "hole")

    clusterer = restart_clusterer(clusterer, saved_parts, FeatureSchema(SCHEMA.features, "cnn", 32))
    embeddings = np.float32(np.tile(points, 4) + np.random.default_rng(0).normal(size=(len(points), 32)))
    cluster_ids, changes = feed_points(clusterer, np.c_[points, embeddings], 450)
    (change,) = changes.values()
    assert "embedding" in change.reason
    assert len(clusterer.state.model.feature_transform.principal_axes)
    assert np.mean(cluster_ids == expected_ids) > 0.97

    clusterer = restart_clusterer(clusterer, saved_parts)
    assert np.mean(feed_points(clusterer, points, 2000).cluster_ids == expected_ids) > 0.97
    assert clusterer.state.clusters[1].name == "hole"


def test_add_defects_gives_the_same_result_for_groups_as_for_single_defects():
    single_clusterer = StreamClusterer(SETTINGS, SCHEMA)
    expected = feed_points(single_clusterer, POINTS)
    clusterer = StreamClusterer(SETTINGS, SCHEMA)
    output = StreamOutput(cluster_ids=[], changes={})
    while (start := len(output.cluster_ids)) < len(POINTS):
        rows = range(len(POINTS))[start : start + min(clusterer.remaining_defect_count, 37)]
        cluster_ids = clusterer.predict_clusters(POINTS[rows])
        updates = clusterer.add_defects(POINTS[rows], rows, references=rows)
        output.cluster_ids.extend(cluster_ids)
        for update in updates:
            output.changes[rows[-1]] = update.change
    assert output == expected
    assert clusterer.take_unsaved_parts() == single_clusterer.take_unsaved_parts()


def test_add_defects_rejects_more_vectors_than_the_batch_can_take():
    rows = range(SETTINGS.batch + 1)
    with pytest.raises(ValueError, match=f"expected 1 to {SETTINGS.batch}"):
        StreamClusterer(SETTINGS, SCHEMA).add_defects(POINTS[rows], rows, references=rows)
