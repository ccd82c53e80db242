"""The rows of `bench` for cameras, recording, the PLC bridges and the dashboard."""

from functools import partial

from benchmarks.camera import measure_camera
from benchmarks.dashboard import measure_latency
from benchmarks.harness import Cell, Row, format_duration, format_frame_rate
from benchmarks.recording import measure_mcap_mb_per_s
from benchmarks.rows_commands import JOURNAL_SIZES
from benchmarks.rows_daemon import AREA_SIZES, record_images
from benchmarks.synthetic_images import TYPICAL_SIZE, make_images, parse_size
from tests.support.plc import run_plc_line

PLC_PART_COUNT = 40


def measure_camera_source(camera_stack, directory, size):
    result = measure_camera(directory, camera_stack, parse_size(size), "starter", round_count=1, duration_s=1)
    return Cell(format_frame_rate(result["camera_fps"]), speedup=result["fraction_of_limit"])


def measure_recording(directory, size):
    images = make_images(size)
    frame_count = min(300_000_000 // images[0].size, 5000)
    _, summary = record_images(directory, images, frame_count)
    mb_per_s = summary["megapixels_per_s"]
    baseline_mb_per_s = measure_mcap_mb_per_s(images, directory / "baseline.mcap", frame_count)
    return Cell(f"{mb_per_s:,.0f} MB/s", speedup=mb_per_s / baseline_mb_per_s)


def measure_plc_bridge(protocol, directory, camera_count):
    result = run_plc_line(directory, protocol, PLC_PART_COUNT, parts_per_s=20, camera_count=camera_count)
    assert not result["wrongly_ok"], f"{result['wrongly_ok']} parts were wrongly reported as ok"
    median_ms, _, _ = result["ms_p50_p99_max"]
    return Cell(f"{format_duration(median_ms / 1000)}, {result['right']}/{PLC_PART_COUNT} correct")


def measure_slowest_page(directory, defect_count):
    latencies = measure_latency(directory, defect_count, request_count=1)["paths"]
    return Cell(format_duration(max(latency["max_ms"] for latency in latencies.values()) / 1000))


def build_rows():
    camera_baseline = "Bare loop or `files:`"
    pylon_sizes = ("64×64", TYPICAL_SIZE, "4096×2560")
    gentl_sizes = ("100×100", "256×256", "800×800")
    return [
        Row("`pylon-emulator:`", camera_baseline, pylon_sizes, partial(measure_camera_source, "pylon")),
        Row("`gentl:`", camera_baseline, gentl_sizes, partial(measure_camera_source, "gentl")),
        Row("`run --record`", "mcap alone", AREA_SIZES, measure_recording),
        Row("`modbus`, cameras: frame to verdict", "", (1, 2, 4), partial(measure_plc_bridge, "modbus")),
        Row("`opcua`, cameras: frame to verdict", "", (1, 2, 4), partial(measure_plc_bridge, "opcua")),
        Row("`dashboard`, defects: slowest page", "", JOURNAL_SIZES, measure_slowest_page),
    ]
