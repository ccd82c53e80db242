"""Export of the journal as JSON lines, CSV and PNG crops."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched, repeat
from pathlib import Path
from types import NoneType
from typing import Any

import msgspec

from flawline.journal.damage import guard_decoder
from flawline.journal.reader import PAGE_SIZE, JournalReader
from flawline.protocol.events import EVENT_TYPES, DefectFeatures, Event, MessageHeader, PhysicalBox

BOX_COLUMNS = ("x", "y", "width", "height")
_FORMULA_PREFIXES = ("=", "+", "-", "@")

_decode_json = guard_decoder(msgspec.json.Decoder().decode, "an event")
_encode_json = msgspec.json.Encoder().encode


def _list_keys(*struct_types: type[msgspec.Struct]) -> list[str]:
    return [key for struct_type in struct_types for key in struct_type.__struct_encode_fields__]


def _list_event_columns() -> list[str]:
    top_level_keys = [
        key for key in _list_keys(Event, *EVENT_TYPES.values()) if key not in ("box", "features", "place")
    ]
    return list(dict.fromkeys(["type", *top_level_keys, *BOX_COLUMNS, *_list_keys(DefectFeatures, PhysicalBox)]))


EVENT_COLUMNS = _list_event_columns()


def export_entries(
    journal: JournalReader,
    start: int | None,
    topics: Collection[str],
    crop_directory: Path | None,
    export_suppressed: bool,
) -> Iterator[bytes]:
    """Return an iterator over the JSON of events from `start` on, restricted to `topics` unless that is empty.

    With `export_suppressed` it yields the stored sample of suppressed regions instead. Iterating writes each crop to
    `crop_directory`, if given.
    """
    if crop_directory:
        crop_directory.mkdir(parents=True, exist_ok=True)
    if export_suppressed:
        return _export_suppressed_regions(journal, crop_directory)
    if topics or crop_directory:
        return _export_events(journal, start, topics, crop_directory)
    return journal.iter_events(start)


def _export_suppressed_regions(journal: JournalReader, crop_directory: Path | None) -> Iterator[bytes]:
    for number, (body, crop) in enumerate(journal.iter_suppressed_regions(), 1):
        if crop_directory:
            from flawline.core.images import encode_png

            (crop_directory / f"turned-down-{number}.png").write_bytes(encode_png(crop))
        yield body


def _export_events(
    journal: JournalReader, start: int | None, topics: Collection[str], crop_directory: Path | None
) -> Iterator[bytes]:
    decode_header = guard_decoder(msgspec.json.Decoder(MessageHeader).decode, "an event")
    for body in journal.iter_events(start):
        header = decode_header(body)
        if topics and header.type not in topics:
            continue
        if crop_directory and header.type == "defect" and (png := journal.read_crop_png(header.seq)):
            (crop_directory / f"{header.seq}.png").write_bytes(png)
        yield body


def flatten_event(body: bytes) -> dict[str, Any]:
    """Return an event's JSON as a CSV row, with a column for each value of `box`, `features` and `place`."""
    row = _decode_json(body)
    row.update(zip(BOX_COLUMNS, row.get("box", ()), strict=False))
    row.update(row.get("features") or ())
    row.update(row.get("place") or ())
    return row


def encode_csv_pages(rows: Iterable[dict[str, Any]], columns: Sequence[str]) -> Iterator[bytes]:
    """Yield UTF-8 CSV: first the header, then `PAGE_SIZE` rows at a time."""
    yield _encode_rows([columns])
    for page in batched(rows, PAGE_SIZE, strict=False):
        present_keys = set[str]().union(*page)
        cell_columns = [
            _convert_column(list(map(dict.get, page, repeat(key)))) if key in present_keys else repeat("", len(page))
            for key in columns
        ]
        yield _encode_rows(zip(*cell_columns, strict=True))


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _convert_column(values: list[Any]) -> Iterable[object]:
    """Apply `_convert_value` to `values`, but not to a column of numbers, and only once to each distinct text."""
    value_types = set(map(type, values))
    if value_types <= {int, float, bool, NoneType}:
        return values
    if value_types <= {str, NoneType}:
        cells_by_value = {value: _convert_value(value) for value in set(values)}
        return map(cells_by_value.__getitem__, values)
    return map(_convert_value, values)


def _convert_value(value: object) -> object:
    """Return `value` as a scalar for a cell. An apostrophe stops a spreadsheet from evaluating text as a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_FORMULA_PREFIXES) else value
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return " ".join(map(str, value))
    return _encode_json(value).decode() if isinstance(value, list | dict) else value
