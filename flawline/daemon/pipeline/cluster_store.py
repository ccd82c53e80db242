"""One camera's cluster state. Each product has its own."""

from typing import NamedTuple

from flawline.clustering.feature_transform import FeatureSchema
from flawline.clustering.feature_vectors import build_feature_schema
from flawline.clustering.serialization import SavedStream, decode_saved_stream
from flawline.clustering.settings import ClusterSettings
from flawline.clustering.stream import StreamClusterer
from flawline.common.state import IncrementalState
from flawline.inspection.inspector import Inspector
from flawline.journal.damage import guard_decoder
from flawline.journal.reader import make_clusters_key
from flawline.journal.writer import JournalWriter


class _DecodedParts(NamedTuple):
    parts: dict[str, bytes]
    schema: FeatureSchema
    saved: SavedStream


class ClusterStore:
    """The `StateComponent` that holds the clusterer of the current product."""

    def __init__(self, camera: str, settings: ClusterSettings, inspector: Inspector, journal: JournalWriter) -> None:
        self._camera = camera
        self._settings = settings
        self._journal = journal
        self._states_by_key: dict[str, IncrementalState] = {}
        """The serialized state of every product that has run, by journal key."""
        self._preloaded: _DecodedParts | None = None
        self.clusterer = self._open_clusterer(inspector, None)

    def preload_parts(self, inspector: Inspector, parts: dict[str, bytes]) -> None:
        """Decode the stored `parts` of `inspector`'s product for the next `load_recipe`. Safe from any thread.

        Raise `InputError` if they are damaged.
        """
        self._preloaded = _DecodedParts(parts, _build_schema(inspector), self._decode_parts(parts, inspector))

    def load_recipe(self, inspector: Inspector, parts: dict[str, bytes] | None) -> None:
        """Continue from `parts`, or if that is None from the state that the recipe's product last had."""
        self.serialize_parts()
        is_same_product = self._product == inspector.recipe.settings.product
        if parts is not None or not is_same_product or self.clusterer.state.schema != _build_schema(inspector):
            self.clusterer.close()
            self.clusterer = self._open_clusterer(inspector, parts)
        self._preloaded = None

    def serialize_parts(self) -> dict[str, bytes]:
        return self._current_state.update_parts(self.clusterer.take_unsaved_parts())

    def take_journal_updates(self) -> dict[str, bytes]:
        self.serialize_parts()
        updates: dict[str, bytes] = {}
        for key, state in self._states_by_key.items():
            updates |= state.take_changes(key)
        return updates

    def close(self) -> None:
        self.clusterer.close()

    def _open_clusterer(self, inspector: Inspector, parts: dict[str, bytes] | None) -> StreamClusterer:
        self._product = inspector.recipe.settings.product
        key = make_clusters_key(self._camera, self._product)
        if key not in self._states_by_key:
            self._states_by_key[key] = IncrementalState(self._journal.read_state(key))
        self._current_state = self._states_by_key[key]
        schema = _build_schema(inspector)
        preloaded = self._preloaded
        if parts is not None:
            self._current_state.replace_parts(parts)
            saved = decode_saved_stream(self._current_state.parts, schema)
        elif preloaded and (preloaded.parts, preloaded.schema) == (self._current_state.parts, schema):
            saved = preloaded.saved
        else:
            saved = self._decode_parts(self._current_state.parts, inspector)
        return StreamClusterer(self._settings, schema, saved)

    def _decode_parts(self, parts: dict[str, bytes], inspector: Inspector) -> SavedStream:
        description = f"the cluster state of {inspector.recipe.settings.product} on {self._camera}"
        return guard_decoder(decode_saved_stream, description)(parts, _build_schema(inspector))


def _build_schema(inspector: Inspector) -> FeatureSchema:
    return build_feature_schema(inspector.embedding, inspector.recipe.settings.uses_colour)
