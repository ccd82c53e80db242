"""The rows of `bench` for commands, each timed from process start to exit, and for the Python API."""

import json
import shutil
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice, product

import cv2
import numpy as np
from sklearn.datasets import make_blobs

from benchmarks import baseline_scripts
from benchmarks.harness import (
    BASELINE_COMMAND,
    EPHEMERAL_ENDPOINT,
    NO_SIZES,
    TIMED_POLL_INTERVAL_S,
    Cell,
    Row,
    format_duration,
    measure_duration_s,
    measure_interleaved,
    measure_process,
    run_flawline,
    shared_resources,
    write_config,
)
from benchmarks.rows_daemon import AREA_SIZES, record_images
from benchmarks.synthetic_images import TYPICAL_SIZE, make_images, write_image_sequence
from flawline.client import Control, Subscriber
from flawline.clustering import KMSVM
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe
from tests.support.cameras import SAMPLE_PRODUCER
from tests.support.processes import FLAWLINE_COMMAND, wait_until
from tests.support.servers import start_server

JOURNAL_SIZES = (100, 20_000, 200_000)
IMAGE_COUNTS = (1, 100, 1000)
POINT_COUNTS = (200, 2000, 20_000)
MIN_TIMED_DURATION_S = 0.05
MAX_WARM_UP_CALL_S = 0.5


def compare_command(directory, arguments, baseline_arguments=None):
    """Return the cell for a Flawline command, against a job of `baseline_scripts.py` if one is given.

    Each run starts in an empty working directory.
    """
    working_directory = directory / "run"
    peaks_mb = []

    def measure_command_s(command):
        shutil.rmtree(working_directory, ignore_errors=True)
        working_directory.mkdir()
        duration_s, peak_mb = measure_process(command, working_directory)
        peaks_mb.append(peak_mb)
        return duration_s

    measure_flawline = partial(measure_command_s, [*FLAWLINE_COMMAND, *arguments])
    measure_baseline = None
    if baseline_arguments:
        measure_baseline = partial(measure_command_s, [*BASELINE_COMMAND, *baseline_arguments])
    duration_s, speedup = measure_interleaved(measure_flawline, measure_baseline)
    return Cell(format_duration(duration_s), speedup, peak_mb=peaks_mb[0])  # Flawline runs first


def compare_calls(flawline_function, baseline_function):
    """Return the cell for one call. A short one is warmed up, and repeated to fill `MIN_TIMED_DURATION_S`."""
    call_s = measure_duration_s(flawline_function)
    if call_s < MAX_WARM_UP_CALL_S:
        baseline_function()
        call_s = measure_duration_s(flawline_function)
    call_count = max(round(MIN_TIMED_DURATION_S / call_s), 1)

    def measure_calls_s(function):
        return measure_duration_s(lambda: [function() for _ in range(call_count)])

    duration_s, speedup = measure_interleaved(
        partial(measure_calls_s, flawline_function), partial(measure_calls_s, baseline_function)
    )
    return Cell(format_duration(duration_s / call_count), speedup)


def write_typical_images(directory, image_count):
    return write_image_sequence(directory / "images", make_images(TYPICAL_SIZE), image_count)


def measure_inspect(directory, image_count):
    image_directory = write_typical_images(directory, image_count)
    return compare_command(directory, ["inspect", "starter", image_directory], ["inspect_images", image_directory])


def measure_evaluate(directory, image_count):
    dataset_directory = directory / "dataset"
    images = make_images(TYPICAL_SIZE)
    masks = [cv2.compare(image, 150, cv2.CMP_GT) for image in images]
    write_image_sequence(dataset_directory / "images/spot", images, image_count)
    write_image_sequence(dataset_directory / "masks/spot", masks, image_count)
    arguments = ["evaluate", "starter", dataset_directory]
    return compare_command(directory, arguments, ["evaluate_dataset", dataset_directory])


def measure_capture(directory, image_count):
    image_directory = write_typical_images(directory, image_count)
    arguments = ["capture", "--source", f"files:{image_directory}", "--out", "dataset"]
    return compare_command(directory, arguments, ["capture_images", image_directory])


def measure_flat_field(directory, size):
    image_directory = write_image_sequence(directory / "images", make_images(size, defect_count=0), file_count=9)
    arguments = ["flat-field", "--source", f"files:{image_directory}", "--out", "flat.png"]
    return compare_command(directory, arguments, ["write_flat_field", image_directory])


def measure_replay(directory, frame_count):
    path, _ = record_images(directory, make_images(TYPICAL_SIZE), frame_count)
    return compare_command(directory, ["replay", path, "--compare"], ["replay_recording", path])


def measure_preview(directory, image_count):
    return compare_command(directory, ["preview", "[0, 33, 34, 28, 17]", write_typical_images(directory, image_count)])


@cache
def ensure_journal(scratch_directory, defect_count):
    """Return a config for one frame per second, whose data directory has `defect_count` defects in the lot `roll`."""
    directory = scratch_directory / f"journal-{defect_count}"
    defects_per_frame = min(defect_count // 20, 100)
    write_image_sequence(directory / "images", make_images(TYPICAL_SIZE, defects_per_frame))
    config = {
        "source": "files:images",
        "recipe": "starter",
        "loops": 0,
        "data_dir": "data",
        "publish": EPHEMERAL_ENDPOINT,
        "calibration": {"mm_per_px": 0.1},
    }
    with ExitStack() as stack:
        start_server(stack, "run", write_config(directory / "line.toml", config | {"rate": 1}))
        Control(directory / "data").lot("roll")
    run_flawline("run", write_config(directory / "fill.toml", config), "--frames", defect_count // defects_per_frame)
    return directory / "line.toml"


@cache
def ensure_paused_daemon(scratch_directory, defect_count):
    """Return the data directory and the status of a paused daemon on the journal of `ensure_journal`."""
    config_path = ensure_journal(scratch_directory, defect_count)
    start_server(shared_resources, "run", config_path)
    data_dir = config_path.with_name("data")
    return data_dir, Control(data_dir).pause()


def measure_restart(directory, defect_count):
    """Return the cell for the time from process start until the daemon is ready. It precedes `ensure_paused_daemon`."""
    config_path = ensure_journal(directory.parent, defect_count)
    data_dir = config_path.with_name("data")

    def restart_daemon():
        with ExitStack() as stack:
            start_server(stack, "run", config_path)
            wait_until(lambda: Control(data_dir).status().ready, interval_s=TIMED_POLL_INTERVAL_S)

    duration_s, _ = measure_interleaved(partial(measure_duration_s, restart_daemon))
    return Cell(format_duration(duration_s))


def make_points(count):
    points, _ = make_blobs(count, n_features=8, centers=5, random_state=0)
    return points


def measure_cluster(directory, point_count):
    path = directory / "points.csv"
    np.savetxt(path, make_points(point_count), fmt="%.4f", delimiter=",", header=",".join("abcdefgh"), comments="")
    return compare_command(directory, ["cluster", path], ["cluster_csv", path])


def measure_agreement(directory, rating_count):
    """Return the cell for random ratings by five raters in three rounds."""
    labels = iter(np.random.default_rng(0).integers(6, size=rating_count))
    lines = [
        f"{item},{rater},{round_number},{next(labels)}"
        for item, rater, round_number in product(range(rating_count // 15), "ABCDE", "123")
    ]
    path = directory / "ratings.csv"
    path.write_text("\n".join(["item,rater,round,label", *lines]))
    return compare_command(directory, ["agreement", path], ["print_agreement", path])


def measure_inspect_image(_directory, size):
    image = make_images(size)[0]
    inspector = Inspector(load_recipe("starter"))
    return compare_calls(partial(inspector.inspect_image, image), lambda: list(baseline_scripts.iter_defects(image)))


def measure_subscriber(directory, event_count):
    def count_subscribed_events():
        with Subscriber(status.endpoints["publish"], start=1) as subscriber:
            return sum(1 for _ in islice(subscriber, event_count))

    def count_queried_events():
        return sum(1 for _ in baseline_scripts.iter_stored_events(status.endpoints["query"], event_count))

    _, status = ensure_paused_daemon(directory.parent, event_count)
    return compare_calls(count_subscribed_events, count_queried_events)


def measure_control_status(directory, defect_count):
    data_dir, _ = ensure_paused_daemon(directory.parent, defect_count)
    return compare_calls(Control(data_dir).status, lambda: json.loads(baseline_scripts.request_status(data_dir)))


def measure_estimator(_directory, point_count):
    points = make_points(point_count)
    return compare_calls(lambda: KMSVM().fit(points).labels_, partial(baseline_scripts.run_km_svm, points))


def build_command_row(name, arguments, baseline_arguments=None):
    """Return the row for a command that has no input size."""

    def measure_command(directory, _size):
        return compare_command(directory, arguments, baseline_arguments)

    return Row(name, "Script" if baseline_arguments else "", NO_SIZES, measure_command)


def build_journal_row(name, template, baseline_template=""):
    """Return the row for a command on a paused daemon's journal.

    The templates are command lines with the fields `data_dir`, `defect_count`, and the endpoints `publish` and `query`.
    """

    def measure_command(directory, defect_count):
        data_dir, status = ensure_paused_daemon(directory.parent, defect_count)
        fields = {"data_dir": data_dir, "defect_count": defect_count, **status.endpoints}
        arguments = template.format(**fields).split()
        return compare_command(directory, arguments, baseline_template.format(**fields).split())

    return Row(name, "Script" if baseline_template else "", JOURNAL_SIZES, measure_command)


def build_rows():
    return [
        build_command_row("`--help`", ["--help"]),
        Row("Restart, defects in the journal", "", JOURNAL_SIZES, measure_restart),
        Row("`inspect`, images", "Script", IMAGE_COUNTS, measure_inspect),
        Row("`evaluate`, images", "Script", IMAGE_COUNTS, measure_evaluate),
        Row("`capture`, images", "Script", IMAGE_COUNTS, measure_capture),
        Row("`flat-field`", "Script", AREA_SIZES, measure_flat_field),
        Row("`replay --compare`, frames", "Script", (10, 300, 3000), measure_replay),
        build_journal_row("`events`, defects", "events {data_dir}", "export_events {data_dir}"),
        build_journal_row("`events --csv`", "events {data_dir} --csv", "export_csv {data_dir}"),
        build_journal_row(
            "`report`, CSV", "report {data_dir} --lot roll --out report.csv", "export_csv {data_dir} lot_defects"
        ),
        build_journal_row("`report`, HTML", "report {data_dir} --lot roll --out report.html"),
        build_journal_row(
            "`subscribe --from 1`",
            "subscribe {publish} --from 1 --count {defect_count}",
            "print_stored_events {query} {defect_count}",
        ),
        build_journal_row("`ctl status`", "ctl status --data-dir {data_dir}", "print_status {data_dir}"),
        Row("`cluster`, rows", "scikit-learn", POINT_COUNTS, measure_cluster),
        Row("`agreement`, ratings", "statsmodels", (150, 15_000, 150_000), measure_agreement),
        Row("`preview`, images", "", IMAGE_COUNTS, measure_preview),
        build_command_row("`recipe`", ["recipe", "starter", "--out", "copy"]),
        build_command_row("`keys`", ["keys", "keys"], ["create_keys"]),
        build_command_row("`cameras --producer`", ["cameras", "--producer", SAMPLE_PRODUCER]),
        build_command_row(
            "`check --seconds 1`", ["check", "--source", "synthetic:", "--recipe", "starter", "--seconds", 1]
        ),
        Row("`Inspector.inspect_image`", "Script", AREA_SIZES, measure_inspect_image),
        Row("`Subscriber`, events", "Script", JOURNAL_SIZES, measure_subscriber),
        Row("`Control.status`, defects", "Script", JOURNAL_SIZES, measure_control_status),
        Row("`KMSVM.fit`, rows", "scikit-learn", POINT_COUNTS, measure_estimator),
    ]
