"""Run a soak test with a dashboard viewer and a subscriber, and report gaps, memory, file descriptors and disk use.

    python -m benchmarks.soak defects|all IMAGES RECIPE [--minutes 20] [--mode line] [--load 0.7]

`defects` records the frames around defects, and `all` every frame. The input rate is the fraction `--load` of the
daemon's full speed with that setting, which is measured first; with `all` it is at most 120 MB/s. The quotas are 5 GB
for recordings and 5.5 GB for the data directory, so that pruning starts early.
Each resource is reported as its peak in each fifth of the run.
"""

import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.dashboard import simulate_viewers
from benchmarks.harness import (
    EPHEMERAL_ENDPOINT,
    create_parser,
    measure_frame_rate,
    read_images,
    read_memory_mb,
    spawn_process,
    write_config,
)
from flawline.client import Control
from tests.support.processes import FLAWLINE_COMMAND, wait_until
from tests.support.servers import start_server

SAMPLE_INTERVAL_S = 2
MAX_RECORD_ALL_MEGAPIXELS_PER_S = 120
MAX_CALIBRATION_S = 30
"""The run that measures full speed is long, because the speed of a shared machine fluctuates."""


def measure_full_frame_rate(config, duration_s):
    """Return the frames per second with `config`, without a viewer or a subscriber."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        start_server(stack, "run", write_config(Path(directory, "line.toml"), config))
        control = Control(Path(directory, "data"))
        wait_until(lambda: control.status().counters.frames)
        return measure_frame_rate(control, duration_s)


def measure_disk_mb(directory, pattern):
    byte_count = 0
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):  # the file was pruned
            byte_count += path.stat().st_size
    return byte_count / 1e6


def sample_resources(processes, data_dir):
    """Return the memory and descriptor count of each of `processes`, a dictionary by name, and the disk use."""
    sample = {}
    for name, process in processes.items():
        sample[f"{name}_mb"] = read_memory_mb(process.pid)
        sample[f"{name}_descriptors"] = len(os.listdir(f"/proc/{process.pid}/fd"))
    sample["recordings_mb"] = measure_disk_mb(data_dir, "recordings/*")
    sample["disk_mb"] = sample["recordings_mb"] + measure_disk_mb(data_dir, "journal.*")
    return sample


def compute_peaks(samples):
    """Return the maximum of each resource in each fifth of `samples`."""
    return {
        name: [round(fifth.max()) for fifth in np.array_split([sample[name] for sample in samples], 5)]
        for name in samples[0]
    }


def run_soak_test(directory, options):
    config = {
        "source": f"files:{options.images.absolute()}",
        "recipe": str(options.recipe.absolute()),
        "mode": options.mode,
        "loops": 0,
        "data_dir": "data",
        "publish": EPHEMERAL_ENDPOINT,
        "calibration": {"mm_per_px": 0.1, "mm_per_row": 0.1},
        "recording": {"start": True, "keep": options.keep, "max_gb": 5},
        "retention": {"max_gb": 5.5},
    }
    frame_megapixels = float(np.mean([image.size for image in read_images(options.images)])) / 1e6
    calibration_s = min(60 * options.minutes / 4, MAX_CALIBRATION_S)
    megapixels_per_s = options.load * frame_megapixels * measure_full_frame_rate(config, calibration_s)
    if options.keep == "all":
        megapixels_per_s = min(megapixels_per_s, MAX_RECORD_ALL_MEGAPIXELS_PER_S)
    config |= {"rate": megapixels_per_s / frame_megapixels, "dashboard": {"listen": "127.0.0.1:*"}}
    config_path = write_config(directory / "line.toml", config)
    gaps_path = directory / "gaps.jsonl"
    control = Control(directory / "data")
    samples = []
    with ExitStack() as stack:
        dashboard, url = start_server(stack, "dashboard", config_path)
        daemon, endpoint = start_server(stack, "run", config_path)
        with gaps_path.open("wb") as gaps_file:
            command = [*FLAWLINE_COMMAND, "subscribe", endpoint, "--from", 1, "--topic", "gap"]
            subscriber = spawn_process(stack, command, stdout=gaps_file, stderr=subprocess.DEVNULL)
        wait_until(lambda: control.status().ready)
        deadline_s = time.monotonic() + 60 * options.minutes
        with simulate_viewers(url, viewer_count=1):
            while time.monotonic() < deadline_s:
                samples.append(sample_resources({"daemon": daemon, "dashboard": dashboard}, directory / "data"))
                time.sleep(SAMPLE_INTERVAL_S)
        status = control.status()
        is_subscriber_running = subscriber.poll() is None
    return {
        "megapixels_per_s": round(megapixels_per_s),
        "counters": status.counters,
        "recording": status.recording,
        "gaps": Counter(json.loads(line)["cause"] for line in gaps_path.read_bytes().splitlines()),
        "subscriber_running": is_subscriber_running,
        **compute_peaks(samples),
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("keep", choices=["defects", "all"])
    parser.add_argument("images", type=Path)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--load", type=float, default=0.7)
    parser.add_argument("--mode", default="area")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(msgspec.json.encode(run_soak_test(Path(directory), options)).decode())


if __name__ == "__main__":
    main()
