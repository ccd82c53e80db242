"""The rows of `bench` for the running daemon.

The daemon and its baseline run in alternating intervals. An interval ends when every subscriber has every event.
"""

import itertools
import re
import time
from contextlib import ExitStack
from functools import partial

import cv2

from benchmarks.baseline_scripts import BaselinePipeline, iter_recorded_frames
from benchmarks.harness import (
    BASELINE_COMMAND,
    EPHEMERAL_ENDPOINT,
    TIMED_POLL_INTERVAL_S,
    Cell,
    Row,
    format_frame_rate,
    measure_interleaved,
    read_memory_mb,
    run_on_looped_images,
    spawn_process,
    write_config,
)
from benchmarks.synthetic_images import (
    TYPICAL_SIZE,
    make_images,
    parse_size,
    write_image_sequence,
)
from flawline.acquisition.synthetic import Web, WebSettings
from flawline.client import Control
from tests.support.opencv_loops import segment_tuned
from tests.support.processes import FLAWLINE_COMMAND, wait_until
from tests.support.servers import start_server

INTERVAL_S = 0.4
LONG_DAEMON_ROUND_S = 3
AREA_SIZES = ("64×64", TYPICAL_SIZE, "5000×5000")
LINE_SIZES = ("512×64", TYPICAL_SIZE, "16384×640")
MAX_UNINSPECTED_FRACTION = 0.02
"""Uninspected frames take no time, so a higher fraction would invalidate the measurement."""


class SubscriberGroup:
    """Subscriber processes that each write their events to a file in `directory`."""

    def __init__(self, stack, command, count, directory):
        directory.mkdir()
        self._paths = [directory / str(index) for index in range(count)]
        for path in self._paths:
            with path.open("wb") as file:
                spawn_process(stack, command, stdout=file)

    def wait_for_event(self, seq):
        """Wait until every subscriber has written the event `seq`."""
        for path in self._paths:
            wait_until(partial(self._has_event, path, seq), interval_s=TIMED_POLL_INTERVAL_S)

    @staticmethod
    def _has_event(path, seq):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - 4096, 0))
            return any(int(match) >= seq for match in re.findall(rb'"seq":(\d+),', file.read()))


def pause_and_drain(control):
    """Pause the daemon, and return its status once no frame is in progress. One `pause` may time out before that."""
    status = control.pause()
    while not all("paused" in camera.alarms for camera in status.cameras.values()):
        status = control.pause()
    return status


def measure_daemon_interval(control, subscribers):
    """Resume the daemon for `INTERVAL_S`, and return the seconds per frame."""
    first_frame_count = control.status().counters.frames
    start_s = time.perf_counter()
    control.resume()
    time.sleep(INTERVAL_S)
    status = pause_and_drain(control)
    subscribers.wait_for_event(status.seq)
    return (time.perf_counter() - start_s) / (status.counters.frames - first_frame_count)


def measure_loop_interval(process_frame, images, flush_events=lambda: None):
    """Process frames from the iterator `images` for `INTERVAL_S`, and return the seconds per frame."""
    frame_count = 0
    start_s = time.perf_counter()
    while time.perf_counter() - start_s < INTERVAL_S:
        process_frame(next(images))
        frame_count += 1
    flush_events()
    return (time.perf_counter() - start_s) / frame_count


def start_baseline_pipeline(stack, directory, images, subscriber_count):
    """Start a `BaselinePipeline` with subscribers, and return a function that measures one interval of it."""
    pipeline = BaselinePipeline(directory)
    stack.callback(pipeline.socket.close, linger=0)
    command = [*BASELINE_COMMAND, "print_live_events", pipeline.socket.last_endpoint.decode()]
    subscribers = SubscriberGroup(stack, command, subscriber_count, directory / "baseline-subscribers")
    for _ in range(subscriber_count):
        pipeline.socket.recv()  # one subscription message

    def flush_events():
        pipeline.commit_events()
        subscribers.wait_for_event(pipeline.seq)

    return partial(measure_loop_interval, pipeline.process_frame, images, flush_events)


def compare_daemon(directory, source, images, baseline=None, subscriber_count=1, camera_count=1, **settings):
    """Return the cell for the daemon on `source`, against a baseline on the infinite iterator `images`.

    `baseline` is a function of one image. The default is a `BaselinePipeline`.
    """
    config = {"recipe": "starter", "loops": 0, "data_dir": "data", "publish": EPHEMERAL_ENDPOINT, **settings}
    config["cameras"] = {f"camera{index or ''}": {"source": source} for index in range(camera_count)}
    with ExitStack() as stack:
        daemon, endpoint = start_server(stack, "run", write_config(directory / "line.toml", config))
        control = Control(directory / "data")
        wait_until(lambda: control.status().counters.frames, interval_s=TIMED_POLL_INTERVAL_S)
        seq = pause_and_drain(control).seq
        command = [*FLAWLINE_COMMAND, "subscribe", endpoint, "--from", 1]
        subscribers = SubscriberGroup(stack, command, subscriber_count, directory / "subscribers")
        subscribers.wait_for_event(seq)
        if baseline:
            measure_baseline = partial(measure_loop_interval, baseline, images)
        else:
            measure_baseline = start_baseline_pipeline(stack, directory, images, subscriber_count)
        measure_daemon = partial(measure_daemon_interval, control, subscribers)
        frame_s, speedup = measure_interleaved(measure_daemon, measure_baseline, long_round_s=LONG_DAEMON_ROUND_S)
        counters = control.status().counters
        assert counters.uninspected_frames <= MAX_UNINSPECTED_FRACTION * counters.frames, (
            f"{counters.uninspected_frames} of {counters.frames} frames were not inspected"
        )
        return Cell(format_frame_rate(1 / frame_s), speedup, peak_mb=read_memory_mb(daemon.pid, "VmHWM"))


def compare_on_images(directory, images, **options):
    """Return the cell for the looped `images`, which both sides hold in memory."""
    image_directory = write_image_sequence(directory / "images", images)
    return compare_daemon(directory, f"files:{image_directory}", itertools.cycle(images), **options)


def measure_cached_files(directory, size=TYPICAL_SIZE, defect_count=1, **options):
    return compare_on_images(directory, make_images(size, defect_count), **options)


def measure_uncached_files(directory, size):
    image_directory = write_image_sequence(directory / "images", make_images(size))
    paths = itertools.cycle(sorted(image_directory.iterdir()))
    images = (cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths)
    return compare_daemon(directory, f"files:{image_directory}", images, cache_mb=0)


def measure_synthetic_source(directory, size):
    width, height = parse_size(size)
    web = Web(WebSettings(width=width, rows=height))
    web.image(0, height)  # renders the texture, which is not to be timed
    images = (web.image(top, height) for top in itertools.count(0, height))
    return compare_daemon(directory, f"synthetic:width={width},rows={height}", images, mode="line")


def record_images(directory, images, frame_count):
    """Record `frame_count` of the looped `images`, and return the recording's path and the daemon's summary."""
    path = directory / "run.mcap"
    image_directory = write_image_sequence(directory / "images", images)
    flags = "--recipe", "starter", "--record", path
    return path, run_on_looped_images(image_directory, frame_count, directory / "recorded", *flags)


def measure_recording_source(directory, size):
    images = make_images(size)
    path, _ = record_images(directory, images, frame_count=min(100_000_000 // images[0].size, 3000))
    recorded_images = (image for _ in itertools.count() for image in iter_recorded_frames(path))
    return compare_daemon(directory, f"recording:{path}", recorded_images)


def build_rows():
    def make_option_sweep(name):
        return lambda directory, value: measure_cached_files(directory, **{name: value})

    return [
        Row("`run`, area mode", "Script", AREA_SIZES, measure_cached_files),
        Row("`run`, area mode", "`tuned`", AREA_SIZES, partial(measure_cached_files, baseline=segment_tuned)),
        Row("`run`, line mode", "Script", LINE_SIZES, partial(measure_cached_files, mode="line")),
        Row("`run`, defects per frame", "Script", (0, 50, 500), make_option_sweep("defect_count")),
        Row("`run`, cameras", "Script", (1, 2, 4), make_option_sweep("camera_count")),
        Row("`run`, subscribers", "Script", (1, 2, 20), make_option_sweep("subscriber_count")),
        Row("`files:`, not cached", "Script", AREA_SIZES, measure_uncached_files),
        Row("`synthetic:`", "Script", LINE_SIZES, measure_synthetic_source),
        Row("`recording:`", "Script", AREA_SIZES, measure_recording_source),
    ]
