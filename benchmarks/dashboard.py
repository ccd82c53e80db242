"""Measure the dashboard's response times on a large journal, and the throughput that open pages cost the daemon.

    python -m benchmarks.dashboard latency [--defects 1000000]
    python -m benchmarks.dashboard overhead IMAGES [--recipe R] [--mode line] [--browser]

`latency` fills one lot with that many defects, then requests each page while the daemon runs. `overhead` runs the
daemon at full speed, alternately alone and with five live pages. It simulates the pages' requests, or with `--browser`
runs Chromium on the same cores.
"""

import json
import shutil
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from benchmarks.harness import EPHEMERAL_ENDPOINT, create_parser, measure_frame_rate, write_config
from benchmarks.synthetic_images import TYPICAL_SIZE, make_images, write_image_sequence
from flawline.client import Control
from flawline.inspection.loading import load_recipe
from flawline.recipe.rules import Rule
from tests.support.processes import wait_until
from tests.support.servers import start_server

VIEWER_COUNT = 5
MEASUREMENT_S = 4
PREVIEW_EXPIRY_S = 5
"""After this long without a request, the daemon has stopped preparing preview images."""
CACHE_EXPIRY_S = 0.5
"""After this long, the dashboard no longer answers from the cache that viewers share."""
LIVE_PAGE_PATHS = ["/api/status", "/api/picture", "/api/map", "/api/status", "/api/picture"]
"""The requests that the live page makes each second."""
TIMED_PATHS = [
    "/",
    "/api/status",
    "/api/picture",
    "/api/map",
    "/api/map?length=1e6",
    "/kinds",
    "/review",
    "/api/defects",
    "/api/defects?label=none",
    "/api/defects?severity=critical&lot=roll",
    "/crops/5.png",
    "/annotate",
    "/teach",
    "/lots",
    "/report?lot=roll",
    "/report?lot=roll&begin=0.01&end=1",
]


def open_connection(url):
    return closing(HTTPConnection(url.removeprefix("http://")))


def measure_request_ms(connection, path):
    start_s = time.perf_counter()
    connection.request("GET", path)
    response = connection.getresponse()
    body = response.read()
    assert response.status == 200, f"GET {path} returned status {response.status}: {body}"
    return 1000 * (time.perf_counter() - start_s)


def start_daemon(stack, directory, image_directory, recipe, mode, *flags):
    """Write `line.toml` in `directory`, start a daemon with the lot `roll`, and return its `Control`."""
    config = {
        "source": f"files:{image_directory}",
        "recipe": str(recipe),
        "mode": mode,
        "loops": 0,
        "data_dir": "data",
        "publish": EPHEMERAL_ENDPOINT,
        "calibration": {"mm_per_px": 0.1, "mm_per_row": 0.1},
        "dashboard": {"listen": "127.0.0.1:*"},
    }
    start_server(stack, "run", write_config(directory / "line.toml", config), *flags)
    control = Control(directory / "data")
    wait_until(lambda: control.status().ready)
    control.lot("roll")
    return control


def fill_journal(directory, defect_count):
    write_image_sequence(directory / "web", make_images(TYPICAL_SIZE, defect_count=100))
    rules = (Rule("critical", min_size_mm=2.4), Rule("minor", max_size_mm=1.8))
    load_recipe("starter").replace_settings(product="web", rules=rules).save(directory / "recipe")
    with ExitStack() as stack:
        control = start_daemon(stack, directory, directory / "web", directory / "recipe", "line")
        while control.status().counters.defects < defect_count:
            time.sleep(0.05)


def measure_latency(directory, defect_count, request_count=5):
    """Return the number of defects in the lot, and the median and maximum response time of each path."""
    if not (directory / "data").exists():
        fill_journal(directory, defect_count)
    with ExitStack() as stack:
        control = start_daemon(stack, directory, directory / "web", directory / "recipe", "line", "--rate", 5)
        _, url = start_server(stack, "dashboard", directory / "line.toml")
        connection = stack.enter_context(open_connection(url))
        time.sleep(1)
        result = {"defects": sum(control.status().cameras["camera"].summary.defects.values()), "paths": {}}
        for path in TIMED_PATHS:
            durations_ms = [measure_request_ms(connection, path)]
            for _ in range(request_count - 1):
                time.sleep(CACHE_EXPIRY_S)
                durations_ms.append(measure_request_ms(connection, path))
            result["paths"][path] = {"median_ms": round(median(durations_ms)), "max_ms": round(max(durations_ms))}
    return result


@contextmanager
def simulate_viewers(url, viewer_count=VIEWER_COUNT):
    """Send the requests of `viewer_count` live pages, with staggered starts, until the block ends."""
    stop_event = threading.Event()

    def poll_live_page():
        with open_connection(url) as connection:
            while not stop_event.is_set():
                for path in LIVE_PAGE_PATHS:
                    stop_event.wait(1 / len(LIVE_PAGE_PATHS) - measure_request_ms(connection, path) / 1000)

    threads = [threading.Thread(target=poll_live_page) for _ in range(viewer_count)]
    for thread in threads:
        thread.start()
        time.sleep(1 / VIEWER_COUNT + 0.03)
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


@contextmanager
def open_browser_pages(url):
    """Keep `VIEWER_COUNT` live pages open in Chromium until the block ends."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        for _ in range(VIEWER_COUNT):
            page = browser.new_page(viewport={"width": 1920, "height": 1080})
            page.goto(url)
            page.wait_for_selector("#map .point", state="attached")
        yield


def measure_overhead(directory, options):
    """Return the daemon's frame rate without viewers, and the percentage of it that the viewers cost."""
    recipe = options.recipe if options.recipe == "starter" else Path(options.recipe).absolute()
    open_viewers = open_browser_pages if options.browser else simulate_viewers
    baseline_rates = []
    losses_percent = []
    with ExitStack() as stack:
        control = start_daemon(stack, directory, options.images.absolute(), recipe, options.mode)
        _, url = start_server(stack, "dashboard", directory / "line.toml")
        for _ in range(options.rounds):
            time.sleep(PREVIEW_EXPIRY_S)
            baseline_rate = measure_frame_rate(control, MEASUREMENT_S)
            with open_viewers(url):
                rate_with_viewers = measure_frame_rate(control, MEASUREMENT_S)
            baseline_rates.append(baseline_rate)
            losses_percent.append(round(100 * (1 - rate_with_viewers / baseline_rate), 1))
    return {
        "frames_per_s": round(median(baseline_rates)),
        "percent_lost": median(losses_percent),
        "percent_lost_per_round": sorted(losses_percent),
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("measurement", choices=["latency", "overhead"])
    parser.add_argument("images", type=Path, nargs="?")
    parser.add_argument("--defects", type=int, default=1_000_000)
    parser.add_argument("--recipe", default="starter")
    parser.add_argument("--mode", default="area")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the journal for later runs")
    parser.add_argument("--browser", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        directory = (options.keep or Path(scratch_directory)).absolute()
        if options.measurement == "latency":
            result = measure_latency(directory, options.defects)
        else:
            result = measure_overhead(directory, options)
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
