"""Helpers that the benchmarks share: running commands, reading their memory, and interleaved timing."""

import argparse
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import cv2
import msgspec

from tests.support.processes import FLAWLINE_COMMAND

BASELINE_COMMAND = [
    "env",
    f"PYTHONPATH={Path(__file__).parents[1]}",
    sys.executable,
    "-m",
    "benchmarks.baseline_scripts",
]
EPHEMERAL_ENDPOINT = "tcp://127.0.0.1:*"
THREAD_COUNT = 2
ROUND_COUNT = 3
LONG_ROUND_S = 1.2
TIMED_POLL_INTERVAL_S = 0.002
"""The `interval_s` for a `wait_until` that is part of a timing."""
MEMORY_SAMPLE_INTERVAL_S = 0.02
NO_SIZES = (None, "", None)
"""The `sizes` of a row that is measured once, in the middle column."""

shared_resources = ExitStack()
"""Processes that several rows use. `bench` ends them after the last row of each module."""


class Cell(NamedTuple):
    """One cell of the `bench` table: Flawline's result, and its speed divided by the baseline's."""

    text: str
    speedup: float | None = None
    peak_mb: float | None = None


class Row(NamedTuple):
    """One row of the `bench` table. `measure` takes an empty directory and one of `sizes`."""

    name: str
    baseline: str
    sizes: tuple
    measure: Callable[..., Cell]


def create_parser(description):
    """Return an argument parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def read_images(directory):
    """Return all images under `directory` in grey, ordered by path."""
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in sorted(Path(directory).rglob("*.*"))]


def write_config(path, config):
    """Write the dictionary `config` as TOML, and return `path`."""
    path.write_bytes(msgspec.toml.encode(config))
    return path


def read_memory_mb(pid, field="VmRSS"):
    """Return a field of /proc/PID/status in MB: `VmRSS` is the resident memory, and `VmHWM` its peak."""
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def run_flawline(*arguments):
    """Run a Flawline command to completion, and return its standard output."""
    result = subprocess.run([*FLAWLINE_COMMAND, *map(str, arguments)], capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{result.args} exited with status {result.returncode}:\n{result.stderr.decode()}")
    return result.stdout


def run_on_looped_images(image_directory, frame_count, data_dir, *flags):
    """Run the daemon for `frame_count` frames, and return its summary."""
    source_flags = "--source", f"files:{image_directory}", "--loops", 0, "--frames", frame_count
    return json.loads(
        run_flawline("run", *source_flags, "--data-dir", data_dir, "--publish", EPHEMERAL_ENDPOINT, *flags)
    )


def spawn_process(stack, command, **popen_options):
    """Return a new process that `stack` kills on exit."""
    process = stack.enter_context(subprocess.Popen(list(map(str, command)), **popen_options))
    stack.callback(process.kill)
    return process


def measure_process(command, directory):
    """Run `command` in `directory`, and return its duration in seconds and its peak memory in MB.

    Memory is sampled, because the peak that `wait4` reports on Linux includes the parent's memory.
    """
    exit_times_s = []
    peak_mb = 0

    def wait_for_exit():
        process.wait()
        exit_times_s.append(time.perf_counter())

    start_s = time.perf_counter()
    with (directory / "stdout").open("wb") as stdout, (directory / "stderr").open("wb") as stderr:
        process = subprocess.Popen(list(map(str, command)), cwd=directory, stdout=stdout, stderr=stderr)
    wait_thread = threading.Thread(target=wait_for_exit)
    wait_thread.start()
    while wait_thread.is_alive():
        with suppress(OSError, TypeError):  # the process has just exited
            peak_mb = read_memory_mb(process.pid, "VmHWM")
        wait_thread.join(MEMORY_SAMPLE_INTERVAL_S)
    if process.returncode:
        raise RuntimeError(f"{command} exited with status {process.returncode}:\n{(directory / 'stderr').read_text()}")
    return exit_times_s[0] - start_s, peak_mb


def measure_duration_s(function):
    """Call `function`, and return the elapsed seconds."""
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def measure_frame_rate(control, duration_s):
    """Return the frames per second that a running daemon processes during the next `duration_s` seconds."""
    first = control.status()
    time.sleep(duration_s)
    last = control.status()
    return (last.counters.frames - first.counters.frames) / (last.time - first.time).total_seconds()


def measure_interleaved(measure_flawline, measure_baseline=None, round_count=ROUND_COUNT, long_round_s=LONG_ROUND_S):
    """Return Flawline's median seconds, and its median speedup over the baseline or None.

    The two functions are called alternately, and each returns its seconds for the same work. If the first round takes
    more than `long_round_s`, it is the only one.
    """
    durations_s = []
    speedups = []
    for index in range(round_count):
        flawline_s = measure_flawline()
        baseline_s = measure_baseline() if measure_baseline else 0
        durations_s.append(flawline_s)
        speedups.append(baseline_s / flawline_s)
        if index == 0 and flawline_s + baseline_s > long_round_s:
            break
    return median(durations_s), median(speedups) if measure_baseline else None


def round_significant(value, digit_count):
    """Return `value` rounded to `digit_count` significant digits."""
    return float(f"{value:.{digit_count}g}")


def format_duration(duration_s):
    if duration_s >= 0.1:
        return f"{round_significant(duration_s, 2):g} s"
    if duration_s >= 1e-4:
        return f"{round_significant(duration_s * 1e3, 2):g} ms"
    return f"{round_significant(duration_s * 1e6, 2):g} µs"


def format_frame_rate(frames_per_s):
    return f"{round_significant(frames_per_s, 3):,g} fps"
