"""Measure a line of parts: the dashboard's response times on a large journal, and the cost of the image archive.

    python -m benchmarks.parts latency [--parts 1000000] [--keep DIRECTORY]
    python -m benchmarks.parts archive IMAGES --recipe R [--rate 20]

`latency` inspects 1,000 parts with ids in one lot, one in twenty of them rejects, and copies their rows until the lot
has `--parts`. It then requests each page while a daemon adds 20 parts a second.
`archive` runs the daemon on IMAGES, alternately without and with the archive. At `--rate`, it reports the additional
CPU time as a percentage of two cores. With `--rate 0` the daemon runs at full speed, and it reports the lost speed.
"""

import json
import resource
import sqlite3
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from benchmarks.dashboard import measure_request_ms, open_connection
from benchmarks.harness import EPHEMERAL_ENDPOINT, THREAD_COUNT, create_parser, write_config
from flawline.client import Control
from flawline.common.data_directory import DataLayout
from flawline.core.frames import Frame
from flawline.daemon.config import load_config
from flawline.daemon.pipeline.resources import PipelineResources
from flawline.daemon.service import Daemon
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe
from tests.support.images import make_part_image, write_images
from tests.support.processes import wait_until
from tests.support.recipes import write_threshold_recipe
from tests.support.servers import start_server

REJECT_INTERVAL = 20
INSPECTED_PART_COUNT = 1000
COPIED_BODY = """json_set(body, '$.seq', seq + :seqs, '$.frame', json_extract(body, '$.frame') + :parts,
    '$.part_id', 'P' || (json_extract(body, '$.frame') + :parts + 1))"""
COPY_STATEMENTS = [
    f"""INSERT INTO events SELECT seq + :seqs, type, {COPIED_BODY} FROM events
        WHERE seq <= :seq_count AND type IN ('part', 'defect')""",
    "INSERT INTO crops SELECT seq + :seqs, width, pixels FROM crops WHERE seq <= :seq_count",
    f"""INSERT INTO lot_defects SELECT seq + :seqs, lot, severity, along + :parts, {COPIED_BODY}, width, pixels
        FROM lot_defects WHERE seq <= :seq_count""",
    """INSERT INTO lot_parts SELECT seq + :seqs, lot, along + :parts, printf('P%d', along + :parts + 1), verdict, cause,
        time_s FROM lot_parts WHERE seq <= :seq_count""",
]
LOT_TOTAL_PATHS = ["$.last_seq", "$.summary.length", "$.summary.rejects", "$.summary.defects.major", "$.filed.major"]
NO_ARCHIVE = {"reject_images_gb": 0, "ok_images_gb": 0}
TIMED_PATHS = [
    "/",
    "/api/status",
    "/api/picture",
    "/api/parts",
    "/api/scores",
    "/api/scores?whole_lot=true",
    "/api/part-map",
    "/kinds",
    "/review",
    "/api/defects",
    "/api/defects?label=none",
    "/api/defects?lot=batch&corrected=yes",
    "/annotate",
    "/teach",
    "/lots",
    "/report?lot=batch",
    "/report?lot=batch&begin=1000&end=900000",
    "/report?part=P1",
    "/report?part=P20",
    "/report.csv?part=P20",
]


class NumberedPartCamera:
    """An endless source of small parts with the ids P1, P2 and so on."""

    supports_backpressure = True

    def __init__(self):
        self._good_image, self._defective_image = (make_part_image(count)[:32, :48].copy() for count in (0, 1))
        self._part_count = 0

    def read(self, timeout_s):
        self._part_count += 1
        image = self._good_image if self._part_count % REJECT_INTERVAL else self._defective_image
        return Frame(image, part_id=f"P{self._part_count}")


def fill_journal(config, part_count):
    """Inspect `INSPECTED_PART_COUNT` parts in the lot `batch`, and copy their rows until it has `part_count`."""
    write_threshold_recipe(Path(config["recipe"]))
    resources = {"camera": PipelineResources(Inspector(load_recipe(config["recipe"])), NumberedPartCamera())}
    daemon_config = load_config(None, config | {"frames": INSPECTED_PART_COUNT})
    with Daemon(daemon_config, resources=resources, lot_name="batch") as daemon:
        daemon.run()
        seq_count = daemon.get_status().seq
    copy_count = max(part_count // INSPECTED_PART_COUNT, 1)
    with closing(sqlite3.connect(DataLayout(Path(config["data_dir"])).journal_file)) as database, database:
        for index in range(1, copy_count):
            offsets = {"seq_count": seq_count, "seqs": index * seq_count, "parts": index * INSPECTED_PART_COUNT}
            for statement in COPY_STATEMENTS:
                database.execute(statement, offsets)
        for path in LOT_TOTAL_PATHS:
            statement = "UPDATE lots SET body = json_set(body, :path, :factor * json_extract(body, :path))"
            database.execute(statement, {"path": path, "factor": copy_count})


def measure_latency(directory, part_count, request_count=3):
    """Return the first and the median response time of each path, while a daemon runs on the filled journal."""
    config = {
        "source": write_images(directory / "images", part=make_part_image()),
        "recipe": str(directory / "recipe"),
        "loops": 0,
        "data_dir": str(directory / "data"),
        "publish": EPHEMERAL_ENDPOINT,
    }
    if not (directory / "data").exists():
        fill_journal(config, part_count)
    config_path = write_config(directory / "line.toml", config | {"rate": 20, "dashboard": {"listen": "127.0.0.1:*"}})
    result = {}
    with ExitStack() as stack:
        start_server(stack, "run", config_path)
        wait_until(lambda: Control(directory / "data").status().ready)
        _, url = start_server(stack, "dashboard", config_path)
        connection = stack.enter_context(open_connection(url))
        time.sleep(1)
        for path in TIMED_PATHS:
            durations_ms = [measure_request_ms(connection, path) for _ in range(request_count)]
            result[path] = {"first_ms": round(durations_ms[0]), "median_ms": round(median(durations_ms))}
    return result


def measure_run(options, retention):
    """Return the elapsed seconds, the CPU seconds and the final status of one run."""
    with tempfile.TemporaryDirectory() as data_dir:
        config = {
            "source": f"files:{options.images}",
            "recipe": options.recipe,
            "loops": 0,
            "frames": options.frames,
            "rate": options.rate or None,
            "threads": THREAD_COUNT,
            "data_dir": data_dir,
            "publish": EPHEMERAL_ENDPOINT,
            "retention": retention,
        }
        with Daemon(load_config(None, config)) as daemon:
            start_cpu_s = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
            daemon.run()
            cpu_s = sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - start_cpu_s
            return daemon.elapsed_s, cpu_s, daemon.get_status()


def measure_archive_cost(options):
    costs_percent = []
    for _ in range(options.rounds):
        baseline_s, baseline_cpu_s, _ = measure_run(options, NO_ARCHIVE)
        elapsed_s, cpu_s, status = measure_run(options, {})
        cost = (cpu_s - baseline_cpu_s) / (THREAD_COUNT * elapsed_s) if options.rate else 1 - baseline_s / elapsed_s
        costs_percent.append(round(100 * cost, 1))
    return {
        "percent_lost": median(costs_percent),
        "percent_lost_per_round": sorted(costs_percent),
        "parts_per_s": round(status.counters.frames / elapsed_s, 1),
        "lost_frames": status.counters.lost_frames,
        "skipped_ok_images": status.storage.skipped_ok_images,
        "skipped_reject_images": status.storage.skipped_reject_images,
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("measurement", choices=["latency", "archive"])
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--parts", type=int, default=1_000_000)
    parser.add_argument("--recipe", default="starter")
    parser.add_argument("--rate", type=float, default=20)
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the journal for later runs")
    options = parser.parse_args()
    if options.measurement == "archive":
        result = measure_archive_cost(options)
    else:
        with tempfile.TemporaryDirectory() as directory:
            result = measure_latency((options.keep or Path(directory)).absolute(), options.parts)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
