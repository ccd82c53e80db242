"""The clustering stage: assigns a band's defects to clusters, and describes how the clusters changed."""

from collections.abc import Sequence

import msgspec
import numpy as np

from flawline.clustering.arrays import Vectors
from flawline.clustering.batch_update import BatchUpdate, ClusterChange
from flawline.clustering.descriptions import summarize_clusters
from flawline.clustering.feature_transform import FeatureSchema
from flawline.clustering.feature_vectors import build_feature_vectors
from flawline.clustering.model import NO_CLUSTER
from flawline.clustering.stream import StreamClusterer
from flawline.common.errors import InputError
from flawline.core.frames import ClusterNaming
from flawline.core.regions import Defect
from flawline.daemon.pipeline.alarms import AlarmChange
from flawline.inspection.result import InspectionResult
from flawline.protocol.events import NEW_CLUSTER_ALARM, UNKNOWN, Kind
from flawline.segmentation.colour_features import measure_colour_shift


class ClusterReport(msgspec.Struct, frozen=True):
    """The content of one `cluster` event, and the alarms that follow it."""

    change: ClusterChange
    clusters: list[Kind]
    silhouette: float | None
    alarm_changes: list[AlarmChange]

    @property
    def event_count(self) -> int:
        return 1 + len(self.alarm_changes)


class BandClustering(msgspec.Struct):
    """The clusters of a band's defects. `cluster_ids` and `cluster_names` have one item per defect."""

    cluster_ids: list[int | None] = []
    cluster_names: list[str | None] = []
    reports_by_defect: dict[int, list[ClusterReport]] = {}
    """By the index of each defect that completed a batch that changed the clusters."""
    reports: Sequence[ClusterReport] = ()
    """From a batch that reached its row limit at the end of the band."""


class ClusterPredictor:
    """Predicts the clusters of the consecutive `defects` of several bands, in as few calls as the model allows."""

    def __init__(self, clusterer: StreamClusterer, defects: Sequence[Defect]) -> None:
        self.clusterer = clusterer
        self._vectors = _build_vectors(defects, clusterer.state.schema)
        self._model = clusterer.state.model
        self._cluster_ids: Sequence[int | None] = ()
        """What `_model` predicts for the first rows of `_vectors`."""

    def take_predictions(self, count: int) -> tuple[Vectors, Sequence[int | None]]:
        """Return the vectors and cluster ids of the next `count` defects, which must fit into the filling batch."""
        clusterer = self.clusterer
        if len(self._cluster_ids) < count or self._model is not clusterer.state.model:
            self._model = clusterer.state.model
            self._cluster_ids = clusterer.predict_clusters(self._vectors[: clusterer.remaining_defect_count])
        predictions = self._vectors[:count], self._cluster_ids[:count]
        self._vectors = self._vectors[count:]
        self._cluster_ids = self._cluster_ids[count:]
        return predictions


def cluster_band(
    predictor: ClusterPredictor, result: InspectionResult, row_offset: int, first_seq: int
) -> BandClustering:
    """Add the defects of `result`, which are the next ones of `predictor`, to its clusterer, and return their clusters.

    `row_offset` converts the rows of `result` to stream rows. The clusterer refers to a defect by the `seq` of its
    event: `first_seq` is that of the first defect, and the events of a defect's reports follow that defect.
    """
    clusterer = predictor.clusterer
    clustering = BandClustering()
    seq = first_seq
    while (start := len(clustering.cluster_ids)) < len(result.defects):
        defects = result.defects[start : start + clusterer.remaining_defect_count]
        state = clusterer.state  # read first: the defects may complete a batch that replaces it
        vectors, cluster_ids = predictor.take_predictions(len(defects))
        rows = [row_offset + defect.region.box[1] + defect.region.box[3] for defect in defects]
        updates = clusterer.add_defects(vectors, rows, range(seq, seq + len(defects)))
        for cluster_id in cluster_ids:
            unassigned_name = UNKNOWN if cluster_id == NO_CLUSTER else None
            clustering.cluster_ids.append(cluster_id or None)
            clustering.cluster_names.append(state.clusters[cluster_id].name if cluster_id else unassigned_name)
        seq += len(defects)
        if updates:
            reports = [_describe_update(update) for update in updates]
            clustering.reports_by_defect[start + len(defects) - 1] = reports
            seq += sum(report.event_count for report in reports)
    if updates := clusterer.advance_to_row(row_offset + result.rows.stop):
        clustering.reports = [_describe_update(update) for update in updates]
    return clustering


def rename_cluster(clusterer: StreamClusterer, naming: ClusterNaming) -> ClusterReport:
    """Apply `naming` and return its report. Raise `InputError`, with nothing changed, if the cluster does not exist."""
    if naming.cluster not in clusterer.state.clusters:
        raise InputError(f"cluster {naming.cluster}: there is none now; `ctl clusters` lists the current ids")
    clusterer.set_name(naming.cluster, naming.name)
    outcome = f"was named {naming.name}" if naming.name else "was left without a name"
    return _describe_update(BatchUpdate(clusterer.state, ClusterChange(f"cluster {naming.cluster} {outcome}")))


def _build_vectors(defects: Sequence[Defect], schema: FeatureSchema) -> Vectors:
    if not defects:
        return np.empty((0, schema.width), np.float32)
    columns = [build_feature_vectors([defect.features for defect in defects], [defect.crop for defect in defects])]
    if schema.has_colour:
        shifts = [measure_colour_shift(defect.crop, defect.region.box, defect.features) for defect in defects]
        columns.append(np.array(shifts, np.float32))
    if schema.embedding_width:
        columns.append(np.array([defect.embedding for defect in defects], np.float32))
    return np.concatenate(columns, axis=1)


def _describe_update(update: BatchUpdate) -> ClusterReport:
    assert update.change
    clusters = summarize_clusters(update.state)
    alarm_changes = [
        AlarmChange(
            alarm_type=NEW_CLUSTER_ALARM,
            is_active=True,
            message=f"a new kind of defect, cluster {cluster.id}: {cluster.description}",
        )
        for cluster in clusters
        if cluster.id in update.change.announced
    ]
    silhouette = None if update.silhouette is None else round(update.silhouette, 4)
    return ClusterReport(change=update.change, clusters=clusters, silhouette=silhouette, alarm_changes=alarm_changes)
