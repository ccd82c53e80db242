"""The Live page: the camera preview, the throughput, the alarms, and the roll map or the panels for parts."""

from typing import Annotated, Any

import msgspec
from flask import Blueprint, Response, render_template

from flawline.common.errors import InputError
from flawline.core.scan_mode import LINE_SCAN, get_unit_scan_mode
from flawline.dashboard.banner import build_banner
from flawline.dashboard.connection import (
    find_camera_status,
    get_connection,
    get_journal,
    get_selected_camera,
    require_camera_status,
)
from flawline.dashboard.json_api import make_json_response, parse_body, parse_query
from flawline.dashboard.messages import format_page_message
from flawline.dashboard.part_map import build_part_map
from flawline.dashboard.part_scores import read_score_points
from flawline.dashboard.roll_map import build_roll_map
from flawline.journal.part_tally import PART_TALLY_KEY, combine_verdicts, decode_part_tally
from flawline.protocol.events import LATCHING_ALARMS, Status

blueprint = Blueprint("live", __name__)


class _ViewportQuery(msgspec.Struct, frozen=True):
    length: Annotated[float, msgspec.Meta(gt=0, le=1e15)] | None = None
    end: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)] | None = None


class _ScoresQuery(msgspec.Struct):
    whole_lot: bool = False


class _AcknowledgeBody(msgspec.Struct):
    kind: str
    camera: str


@blueprint.get("/")
def render_page() -> str:
    """Render the page, which its scripts then fill."""
    camera_status = find_camera_status()
    scan_mode = get_unit_scan_mode(camera_status.summary.unit) if camera_status else LINE_SCAN
    return render_template(f"live_{scan_mode.name}.html")


@blueprint.get("/api/status")
def get_status() -> Response:
    """Return the banner, the selected camera's status, and the lot's grade and the alarms over all cameras."""
    connection = get_connection()
    status = connection.status
    cameras = status.cameras if status else {}
    banner = build_banner(status)
    banner.detail = format_page_message(banner.detail, connection.data_dir)
    alarms = [
        msgspec.to_builtins(alarm)
        | {
            "message": format_page_message(alarm.message, connection.data_dir),
            "camera": camera,
            "latches": alarm.kind in LATCHING_ALARMS,
        }
        for camera, camera_status in cameras.items()
        for alarm in reversed(camera_status.notices)
    ]
    return make_json_response(
        {
            "skipped_reject_count": status.storage.skipped_reject_images if status else 0,
            "run": status.run if status else None,
            "is_ready": bool(status and status.ready),
            "banner": banner,
            "camera": cameras.get(get_selected_camera() or ""),
            "lot": _summarize_lot(status) if status else None,
            "alarms": alarms,
        }
    )


@blueprint.get("/api/picture")
def get_preview() -> Response:
    """Return the selected camera's latest `PreviewImage`, or null if none is available."""
    connection = get_connection()
    camera = get_selected_camera()

    def encode_preview() -> bytes:
        try:
            preview = connection.query_control.picture(camera=camera) if connection.status else None
        except InputError:  # the request times out during a changeover
            preview = None
        return msgspec.json.encode(preview)

    return make_json_response(connection.get_cached(("preview", camera), encode_preview))


@blueprint.get("/api/map")
def get_roll_map() -> Response:
    """Return the `RollMap` for the query's `length` and `end`."""
    camera, camera_status = require_camera_status()
    viewport = parse_query(_ViewportQuery)

    def encode_roll_map() -> bytes:
        return msgspec.json.encode(build_roll_map(get_journal(), camera, camera_status, viewport.length, viewport.end))

    return make_json_response(get_connection().get_cached((camera, viewport), encode_roll_map))


@blueprint.get("/api/parts")
def get_part_tally() -> Response:
    """Return the `PartTally`, and the combined verdict on its current part."""
    tally = decode_part_tally(get_journal().read_state(PART_TALLY_KEY))
    verdict = combine_verdicts(camera.verdict for camera in tally.current_part) if tally.current_part else None
    return make_json_response({"verdict": verdict, "tally": tally})


@blueprint.get("/api/scores")
def get_scores() -> Response:
    """Return the selected camera's `ScorePoint`s."""
    camera, _ = require_camera_status()
    is_whole_lot = parse_query(_ScoresQuery).whole_lot

    def encode_scores() -> bytes:
        return msgspec.json.encode(read_score_points(get_journal(), camera, is_whole_lot))

    return make_json_response(get_connection().get_cached(("scores", camera, is_whole_lot), encode_scores))


@blueprint.get("/api/part-map")
def get_part_map() -> Response:
    """Return the selected camera's `PartMap`, or null if its recipe has no part."""
    camera, camera_status = require_camera_status()
    connection = get_connection()

    def encode_part_map() -> bytes:
        return msgspec.json.encode(build_part_map(get_journal(), connection.data_dir, camera, camera_status.recipe))

    return make_json_response(connection.get_cached(("part map", camera), encode_part_map))


@blueprint.post("/api/acknowledge")
def acknowledge_alarm() -> Response:
    """Acknowledge one latching alarm of one camera."""
    body = parse_body(_AcknowledgeBody)
    connection = get_connection()
    connection.record_status(connection.control.acknowledge(body.kind, body.camera))
    return make_json_response()


def _summarize_lot(status: Status) -> dict[str, Any]:
    """Return the open lot's name, and the worst grade and uninspected fraction of any camera."""
    summaries = [camera_status.summary for camera_status in status.cameras.values()]
    return {
        "name": status.lot,
        "grade": max(summaries, key=lambda summary: summary.rank).grade,
        "uninspected_fraction": max(summary.uninspected_share for summary in summaries),
    }
