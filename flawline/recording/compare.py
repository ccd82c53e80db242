"""Finding the differences between the events of a recording and those of its replay."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from flawline.core.scan_mode import ScanMode

type EventDict = dict[str, Any]
type EventPair = tuple[EventDict | None, EventDict | None]
"""A recorded event and the replayed event that matches it. At most one of them is None."""
type ChangeType = Literal["gained", "lost", "relabelled", "changed", "extra", "missing"]

IGNORED_FIELDS = {"seq", "time", "recipe"}
IGNORED_FIELDS_ACROSS_RECIPES = IGNORED_FIELDS | {"score"}
"""With another recipe, the `score` of every part would differ and hide the changed verdicts."""
FLOAT_TOLERANCE = 1e-4
FLOAT_TOLERANCES_BY_FIELD = {"score": 1e-2}
"""Each tolerance is one unit in the field's last decimal, which another processor may round differently."""


class Difference(msgspec.Struct, frozen=True):
    """A defect is `gained`, `lost`, `relabelled` or `changed`. Any other event is `extra`, `missing` or `changed`."""

    change: ChangeType
    type: str
    camera: str
    frame: int | None
    fields: list[str]
    recorded: EventDict | None
    replayed: EventDict | None


def find_differences(
    recorded: Iterable[EventDict], replayed: Iterable[EventDict], scan_mode: ScanMode
) -> list[Difference]:
    """Return the differences between two lists of one camera's events, sorted by frame.

    In line mode, boxes are in stream rows, so a defect also matches one that overlaps it in another frame.
    """
    recorded_by_key = _index_events(recorded)
    replayed_by_key = _index_events(replayed)
    pairs: list[EventPair] = []
    unmatched_groups: dict[int, tuple[list[EventDict], list[EventDict]]] = defaultdict(lambda: ([], []))
    for key, event in (recorded_by_key | replayed_by_key).items():
        if event["type"] != "defect" or (key in recorded_by_key and key in replayed_by_key):
            pairs.append((recorded_by_key.get(key), replayed_by_key.get(key)))
        else:
            coordinate_system_id = scan_mode.get_coordinate_system_id(event["frame"])
            recorded_group, replayed_group = unmatched_groups[coordinate_system_id]
            (recorded_group if key in recorded_by_key else replayed_group).append(event)
    for recorded_group, replayed_group in unmatched_groups.values():
        pairs += _match_by_overlap(recorded_group, replayed_group)
    differences = [difference for pair in pairs if (difference := _compare_pair(*pair))]
    return sorted(differences, key=lambda difference: (difference.frame is None, difference.frame or 0))


def _index_events(events: Iterable[EventDict]) -> dict[object, EventDict]:
    """Return the events by their identifying fields. Changeovers are omitted: they are inputs and not results."""
    key_counts: Counter[object] = Counter()
    events_by_key: dict[object, EventDict] = {}
    for event in events:
        if event["type"] != "recipe":
            alarm_or_lot_fields = map(event.get, ("kind", "active", "state"))
            key = (event["type"], _get_frame(event), *event.get("box", ()), *alarm_or_lot_fields)
            key_counts[key] += 1
            events_by_key[key, key_counts[key]] = event
    return events_by_key


def _match_by_overlap(recorded: list[EventDict], replayed: list[EventDict]) -> Iterator[EventPair]:
    """Greedily pair each recorded defect with the unmatched replayed defect whose box overlaps it most."""
    boxes = np.array([defect["box"] for defect in replayed]).reshape(-1, 4)
    starts = boxes[:, :2]
    ends = starts + boxes[:, 2:]
    is_unmatched = np.ones(len(boxes), bool)
    for defect in recorded:
        start, size = np.reshape(defect["box"], (2, 2))
        overlap_areas = is_unmatched * (np.minimum(ends, start + size) - np.maximum(starts, start)).clip(0).prod(1)
        if overlap_areas.any():
            best_index = overlap_areas.argmax()
            is_unmatched[best_index] = False
            yield defect, replayed[best_index]
        else:
            yield defect, None
    for index in np.flatnonzero(is_unmatched):
        yield None, replayed[index]


def _compare_pair(recorded: EventDict | None, replayed: EventDict | None) -> Difference | None:
    event = recorded or replayed or {}
    is_defect = event["type"] == "defect"
    fields = []
    change: ChangeType
    if recorded and replayed:
        fields = _find_changed_fields(recorded, replayed)
        if not fields:
            return None
        change = "relabelled" if is_defect and "label" in fields else "changed"
    elif recorded:
        change = "lost" if is_defect else "missing"
    else:
        change = "gained" if is_defect else "extra"
    return Difference(
        change=change,
        type=event["type"],
        camera=event["camera"],
        frame=_get_frame(event),
        fields=fields,
        recorded=recorded,
        replayed=replayed,
    )


def _find_changed_fields(recorded: EventDict, replayed: EventDict) -> list[str]:
    is_same_recipe = recorded.get("recipe") == replayed.get("recipe")
    ignored_fields = IGNORED_FIELDS if is_same_recipe else IGNORED_FIELDS_ACROSS_RECIPES
    return [
        name
        for name, value in recorded.items()
        if name not in ignored_fields
        and not _is_equivalent(value, replayed.get(name), FLOAT_TOLERANCES_BY_FIELD.get(name, FLOAT_TOLERANCE))
    ]


def _is_equivalent(recorded: Any, replayed: Any, tolerance: float) -> bool:
    """Compare two values. Only recorded keys are compared, because a later version may add fields."""
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        return all(_is_equivalent(value, replayed.get(name), tolerance) for name, value in recorded.items())
    if isinstance(recorded, float) and isinstance(replayed, int | float):
        # The factor covers the rounding error in a difference of one unit in the last decimal.
        return abs(recorded - replayed) <= tolerance * 1.000001
    return bool(recorded == replayed)


def _get_frame(event: EventDict) -> int | None:
    return event.get("frame", event.get("first_frame"))
