"""The owner of one camera's state, which both the journal and recordings store.

To add a stateful feature, implement `StateComponent` and add it to `CameraState._components`. It is then journalled,
recorded, restored in a replay and notified of changeovers.
"""

from datetime import UTC, datetime
from typing import Protocol

import msgspec

from flawline.clustering.state import ClusterState
from flawline.clustering.stream import StreamClusterer
from flawline.common.clock import ClockReading, read_clocks
from flawline.core.frames import StreamPosition
from flawline.daemon.config import CameraConfig
from flawline.daemon.pipeline.checkpoint import make_checkpoint_key, read_checkpoint
from flawline.daemon.pipeline.cluster_store import ClusterStore
from flawline.daemon.pipeline.quality_store import QualityStore
from flawline.inspection.inspector import Inspector
from flawline.journal.writer import JournalWriter
from flawline.production.lot_statistics import LotStatistics
from flawline.production.quality_monitor import QualityMonitor
from flawline.protocol.events import ActiveAlarm
from flawline.recording.steps import CLUSTERS_COMPONENT, QUALITY_COMPONENT, PipelineSnapshot

_encode_json = msgspec.json.Encoder().encode


class StateComponent(Protocol):
    """State that is serialized as named parts, of which few change between two commits."""

    def load_recipe(self, inspector: Inspector, parts: dict[str, bytes] | None) -> None:
        """Switch to `inspector`'s recipe. Unless `parts` is None, also replace the state with it."""

    def serialize_parts(self) -> dict[str, bytes]:
        """Return all parts of the current state. A recording keeps the dictionary, so never mutate it."""

    def take_journal_updates(self) -> dict[str, bytes]:
        """Return the parts that changed since the last call, by journal key. An empty value deletes a part."""

    def close(self) -> None:
        """Release threads and other resources."""


class CameraState:
    """Only the daemon's main thread changes it. Any thread may read `recipe`, `checkpoint` and `cluster_state`."""

    def __init__(self, camera: str, config: CameraConfig, inspector: Inspector, journal: JournalWriter) -> None:
        self.camera = camera
        self.recipe = inspector.recipe
        self.checkpoint = read_checkpoint(journal, camera)
        if self.checkpoint.updated_at and not self.checkpoint.outage_start:  # written by an earlier release
            self.checkpoint.outage_start = ClockReading(self.checkpoint.updated_at.timestamp())
        self._checkpoint_key = make_checkpoint_key(camera)
        self._clusters = ClusterStore(camera, config.clustering, inspector, journal)
        self._quality = QualityStore(camera, config, inspector, journal)
        self._components: dict[str, StateComponent] = {
            CLUSTERS_COMPONENT: self._clusters,
            QUALITY_COMPONENT: self._quality,
        }
        if self.lot_statistics.unit != config.unit:  # the stored position is in another unit
            self.checkpoint.position_sample = None

    @property
    def clusterer(self) -> StreamClusterer:
        return self._clusters.clusterer

    @property
    def cluster_state(self) -> ClusterState:
        return self._clusters.clusterer.state

    @property
    def quality_monitor(self) -> QualityMonitor:
        return self._quality.monitor

    @property
    def lot_statistics(self) -> LotStatistics:
        return self._quality.monitor.state.lot_statistics

    @lot_statistics.setter
    def lot_statistics(self, statistics: LotStatistics) -> None:
        self._quality.monitor.state.lot_statistics = statistics

    def list_active_alarms(self) -> list[ActiveAlarm]:
        return [
            ActiveAlarm(
                kind=alarm_type,
                message=self.checkpoint.alarm_messages.get(alarm_type, ""),
                acknowledged=self.quality_monitor.is_acknowledged(alarm_type),
            )
            for alarm_type in self.checkpoint.alarms
        ]

    def preload_clusters(self, inspector: Inspector, parts: dict[str, bytes]) -> None:
        """Decode the stored cluster `parts` for `change_recipe`, or raise `InputError`. Safe from any thread."""
        self._clusters.preload_parts(inspector, parts)

    def change_recipe(self, inspector: Inspector) -> None:
        self.recipe = inspector.recipe
        for component in self._components.values():
            component.load_recipe(inspector, None)

    def take_journal_updates(self) -> dict[str, bytes]:
        """Return the entries of the journal's state table that changed since the last call."""
        updates: dict[str, bytes] = {}
        for component in self._components.values():
            updates |= component.take_journal_updates()
        self.checkpoint.updated_at = datetime.now(UTC)
        if not (self.lot_statistics.is_in_outage and self.checkpoint.outage_start):
            self.checkpoint.outage_start = read_clocks()
        updates[self._checkpoint_key] = _encode_json(self.checkpoint)
        return updates

    def take_snapshot(self, position: StreamPosition, required_row_count: int, open_runs: bytes) -> PipelineSnapshot:
        """Return the state for a recording. The arguments describe the band builder, which runs ahead of the state."""
        return PipelineSnapshot(
            recipe=self.recipe.files,
            position=position,
            alarms=self.checkpoint.alarms,
            position_sample=self.checkpoint.position_sample,
            required_row_count=required_row_count,
            open_runs=open_runs,
            components={name: component.serialize_parts() for name, component in self._components.items()},
        )

    def restore_snapshot(self, inspector: Inspector, snapshot: PipelineSnapshot) -> None:
        """Continue from `snapshot` with `inspector`'s recipe. A component that `snapshot` lacks keeps its state."""
        self.recipe = inspector.recipe
        for name, component in self._components.items():
            component.load_recipe(inspector, snapshot.components.get(name))
        self.checkpoint.position = snapshot.position
        self.checkpoint.alarms = snapshot.alarms
        self.checkpoint.position_sample = snapshot.position_sample

    def close(self) -> None:
        for component in self._components.values():
            component.close()
