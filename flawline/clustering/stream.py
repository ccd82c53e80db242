"""KM-SVM on a stream: each defect is assigned immediately, and full batches are processed on a worker thread."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import numpy as np
from msgspec.structs import replace

from flawline.clustering.arrays import Vectors
from flawline.clustering.batch_update import BatchUpdate, process_batch
from flawline.clustering.feature_transform import FeatureSchema, FeatureSpec
from flawline.clustering.separation import MIN_CLUSTER_SIZE
from flawline.clustering.serialization import (
    CURSOR_PART,
    STATE_PART,
    BatchCursor,
    PendingBatch,
    SavedStream,
    decode_saved_stream,
    encode_part,
)
from flawline.clustering.settings import ClusterSettings
from flawline.clustering.state import ClusterState

log = logging.getLogger(__name__)


class StreamClusterer:
    """Assigns the defects of one stream to clusters, and updates the model as batches fill.

    Results depend only on the defects, their stream rows and `saved`, never on timing: the update for a batch
    takes effect when the next batch closes, and is waited for if it is late.

    `state` is replaced and never mutated, so any thread may read it.
    """

    def __init__(self, settings: ClusterSettings, schema: FeatureSchema, saved: SavedStream | None = None) -> None:
        """Continue from `saved`, whose batches the clusterer then owns, or start without defects."""
        self._settings = settings
        self._saved_state, self._saved_cursor, self._batches = saved or decode_saved_stream({}, schema)
        self.state = self._saved_state or ClusterState.create_empty(schema)
        self._cursor = self._saved_cursor
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="cluster")
        self._pending_update: Future[BatchUpdate] | None = None
        if not self.state.model:
            _warm_up_libraries()
        if schema != self.state.schema:
            self._migrate_schema(schema)
        self._submit_update()

    @property
    def remaining_defect_count(self) -> int:
        """The number of defects that will close the filling batch, after which the model may change."""
        return max(self._settings.batch - len(self._batches[self._cursor.filling_slot]), 1)

    def predict_clusters(self, vectors: Vectors) -> Sequence[int | None]:
        """Return each defect's cluster id: None until there is a model, and `NO_CLUSTER` for an unknown defect."""
        model = self.state.model
        return model.predict(vectors).tolist() if model else [None] * len(vectors)

    def add_defects(self, vectors: Vectors, rows: Sequence[int], references: Sequence[int]) -> Sequence[BatchUpdate]:
        """Add defects to the filling batch, after predicting them. Return the updates that changed the clusters.

        `vectors` has from 1 to `remaining_defect_count` rows, and `rows` are the defects' stream rows.
        """
        remaining_count = self.remaining_defect_count
        if not 1 <= len(vectors) <= remaining_count:
            raise ValueError(f"`vectors` has {len(vectors)} rows, expected 1 to {remaining_count}")
        batch = self._batches[self._cursor.filling_slot]
        if not batch:
            self._cursor = replace(self._cursor, opened_row=rows[0])
        batch.add_defects(vectors, references)
        if len(vectors) < remaining_count:
            return ()
        return self._close_batch(rows[-1], wait=not self.state.model)

    def advance_to_row(self, row: int) -> Sequence[BatchUpdate]:
        """Close and process a batch that is `batch_rows` old at `row`. Return the updates that changed the clusters."""
        if row - self._cursor.opened_row < self._settings.batch_rows:
            return ()
        min_batch_size = 1 if self.state.model else MIN_CLUSTER_SIZE
        if len(self._batches[self._cursor.filling_slot]) >= min_batch_size:
            return self._close_batch(row, wait=True)
        return self._wait_for_update()

    def set_name(self, cluster: int, name: str | None) -> None:
        """Set or remove the name of `cluster`. Raise `KeyError` if there is no such cluster."""
        statistics = replace(self.state.clusters[cluster], name=name, awaits_name=False)
        self.state = replace(self.state, clusters=self.state.clusters | {cluster: statistics})
        # The pending update started from the state without the name, and might merge or remove the cluster.
        if self._pending_update:
            self._pending_update.cancel()
        self._submit_update()

    def take_unsaved_parts(self) -> dict[str, bytes]:
        """Return the parts that changed since the last call, by name. An empty value deletes a part.

        Applied in order, the results add up to the parts that `decode_saved_stream` reads.
        """
        parts = self._batches[0].take_unsaved_parts() | self._batches[1].take_unsaved_parts()
        if self._cursor is not self._saved_cursor:
            parts[CURSOR_PART] = encode_part(self._cursor)
            self._saved_cursor = self._cursor
        if self.state is not self._saved_state:
            parts[STATE_PART] = encode_part(self.state)
            self._saved_state = self.state
        return parts

    def close(self) -> None:
        """Wait for the worker thread to end."""
        self._executor.shutdown()

    @property
    def _closed_batch(self) -> PendingBatch:
        return self._batches[1 - self._cursor.filling_slot]

    def _close_batch(self, row: int, wait: bool) -> list[BatchUpdate]:
        """Apply the previous batch's update, swap the slots and submit the next. With `wait`, apply that one too."""
        updates = self._wait_for_update()
        skip_sweep = not wait and row - self._cursor.last_sweep_row < self._settings.sweep_rows
        self._cursor = BatchCursor(
            filling_slot=1 - self._cursor.filling_slot,
            opened_row=row,
            last_sweep_row=self._cursor.last_sweep_row if skip_sweep else row,
            skip_sweep=skip_sweep,
        )
        self._submit_update()
        if wait:
            updates += self._wait_for_update()
        return updates

    def _submit_update(self) -> None:
        if self._closed_batch:
            vectors, references = self._closed_batch.get_defects()
            self._pending_update = self._executor.submit(
                process_batch, self.state, vectors, references, self._settings, self._cursor.skip_sweep
            )

    def _wait_for_update(self) -> list[BatchUpdate]:
        """Apply the pending update, if any. Return it in a list if it changed the clusters."""
        if self._pending_update is None:
            return []
        try:
            update = self._pending_update.result()
        except Exception:  # the batch is persistent, so propagating the error would stop the daemon at every restart
            log.exception("internal error in clustering; the batch was skipped. Please report this traceback")
            update = BatchUpdate(self.state)
        self.state = update.state
        self._pending_update = None
        self._closed_batch.clear()
        return [update] if update.change else []

    def _migrate_schema(self, schema: FeatureSchema) -> None:
        """Convert all vectors to `schema`, which differs in its embedding or in having the colour features.

        The model uses only the scalar features until every cluster has samples with a new embedding.
        """
        old_schema = self.state.schema
        for batch in self._batches:
            vectors, references = batch.get_defects()
            batch.clear(schema.width)
            batch.add_defects(_convert_vectors(vectors, old_schema, schema), references)
        samples = replace(self.state.samples, vectors=_convert_vectors(self.state.samples.vectors, old_schema, schema))
        state = replace(self.state, schema=schema, samples=samples)
        self.state = state.refit_model() if state.model else state


def _convert_vectors(vectors: Vectors, old_schema: FeatureSchema, schema: FeatureSchema) -> Vectors:
    """Return `vectors` in `schema`, with NaN where `old_schema` has no such column.

    The scalar features of one schema must be a prefix of those of the other.
    """
    converted = np.full((len(vectors), schema.width), np.nan, np.float32)
    shared_count = min(len(old_schema.features), len(schema.features))
    converted[:, :shared_count] = vectors[:, :shared_count]
    if (old_schema.embedding_name, old_schema.embedding_width) == (schema.embedding_name, schema.embedding_width):
        converted[:, len(schema.features) :] = vectors[:, len(old_schema.features) :]
    return converted


@cache
def _warm_up_libraries() -> None:
    """Process a dummy batch: the libraries' first calls are slow, and inspection blocks for the first model."""
    vectors = (np.arange(20) % 2 * 9 + np.arange(20) / 20).astype(np.float32)[:, None]
    state = ClusterState.create_empty(FeatureSchema(features=(FeatureSpec("dummy"),)))
    process_batch(state, vectors, range(20), ClusterSettings(batch=10))
