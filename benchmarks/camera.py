"""Measure the daemon on a camera stack, against a bare grab loop and against the same frames read from files.

    python -m benchmarks.camera [--stack pylon|gentl] [--size 4096×256] [--recipe R] [--rounds N]

pylon's emulator is set to the lower of those two rates; the sample GenTL producer has a fixed rate. Only inspected
frames count. The recipe `no-defects` is `starter` with an erosion that removes the whole test pattern: inspection is
then fastest, and acquisition takes the largest fraction of the time.
"""

import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import cv2

from benchmarks.harness import EPHEMERAL_ENDPOINT, create_parser, measure_frame_rate, write_config
from benchmarks.synthetic_images import TYPICAL_SIZE, parse_size
from flawline.client import Control
from flawline.inspection.loading import load_recipe
from tests.support.cameras import EMULATOR_SOURCE, SAMPLE_PRODUCER
from tests.support.processes import wait_until
from tests.support.servers import start_server

EMULATOR_FRAMES_PER_S = 5000
SAVED_FRAME_COUNT = 16
MIN_SAVED_FRAME_COUNT = 4
SAVED_FRAME_STRIDE = 4


@contextmanager
def open_pylon_camera(width, height):
    """Yield a function that grabs one image from pylon's emulator, and the camera's `source`."""
    os.environ["PYLON_CAMEMU"] = "1"
    from pypylon import pylon

    def grab_image():
        with camera.RetrieveResult(1000) as result:
            return result.Array

    transport_layer = pylon.TlFactory.GetInstance().CreateTl("BaslerCamEmu")
    camera = pylon.InstantCamera(transport_layer.CreateDevice(transport_layer.EnumerateDevices()[0]))
    camera.Open()
    camera.Width.Value = width
    camera.Height.Value = height
    camera.AcquisitionFrameRateAbs.Value = EMULATOR_FRAMES_PER_S
    camera.ExposureTimeAbs.Value = 100
    camera.StartGrabbing(pylon.GrabStrategy_OneByOne)
    yield grab_image, EMULATOR_SOURCE
    camera.DestroyDevice()


@contextmanager
def open_gentl_camera(width, height):
    """Yield a function that grabs one grey image from the sample GenTL producer, and the camera's `source`."""
    from harvesters.core import Harvester

    def grab_image():
        with camera.fetch() as buffer:
            return cv2.cvtColor(buffer.payload.components[0].data.reshape(height, width, 4), cv2.COLOR_RGBA2GRAY)

    with Harvester() as harvester:
        harvester.add_file(str(SAMPLE_PRODUCER))
        harvester.update()
        with harvester.create(0) as camera:
            node_map = camera.remote_device.node_map
            node_map.Width.value = width
            node_map.Height.value = height
            camera.start()
            yield grab_image, f"gentl:{SAMPLE_PRODUCER}#{harvester.device_info_list[0].serial_number}"


CAMERA_STACKS = {"pylon": open_pylon_camera, "gentl": open_gentl_camera}


def measure_bare_loop(camera_stack, size, duration_s, image_directory):
    """Return the frames per second of a loop that only grabs arrays, and the `source`. Save some frames first."""
    with CAMERA_STACKS[camera_stack](*size) as (grab_image, source):
        saving_deadline_s = time.perf_counter() + duration_s
        for index in range(SAVED_FRAME_COUNT):
            images = [grab_image() for _ in range(SAVED_FRAME_STRIDE)]
            cv2.imwrite(f"{image_directory}/{index}.png", images[-1])
            if index + 1 >= MIN_SAVED_FRAME_COUNT and time.perf_counter() > saving_deadline_s:
                break
        frame_count = 0
        start_s = time.perf_counter()
        while time.perf_counter() - start_s < duration_s:
            frame_count += grab_image().size > 0
        return frame_count / (time.perf_counter() - start_s), source


def measure_daemon(scratch_directory, recipe, size, duration_s, source, *flags):
    """Return the frames per second that the daemon inspects from `source`, after a warm-up."""
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory, ExitStack() as stack:
        config = {"data_dir": "data", "publish": EPHEMERAL_ENDPOINT, "device": {"region": [0, 0, *size]}}
        config_path = write_config(Path(directory, "line.toml"), config | {"allow_identical_frames": True})
        start_server(stack, "run", config_path, "--recipe", recipe, "--source", source, *flags)
        control = Control(Path(directory, "data"))
        wait_until(lambda: control.status().counters.frames)
        time.sleep(duration_s / 3)
        return measure_frame_rate(control, duration_s)


def measure_camera(scratch_directory, camera_stack, size, recipe, round_count, duration_s):
    """Return the median of each frame rate, and of the camera's rate divided by the lower of the other two."""
    image_directory = scratch_directory / "images"
    image_directory.mkdir()
    if recipe == "no-defects":
        recipe = scratch_directory / "recipe.toml"
        recipe.write_text(load_recipe("starter").text.decode().replace("radius = 1", "radius = 2"))
    measure_source = partial(measure_daemon, scratch_directory, recipe, size, duration_s)
    rounds = []
    for _ in range(round_count):
        # pypylon and harvesters cannot be loaded in one process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            future = executor.submit(measure_bare_loop, camera_stack, size, duration_s, image_directory)
            bare_fps, source = future.result()
        files_fps = measure_source(f"files:{image_directory}", "--loops", 0)
        limit_fps = min(bare_fps, files_fps)
        rate_flags = ["--rate", limit_fps] if camera_stack == "pylon" else []
        camera_fps = measure_source(source, *rate_flags)
        rounds.append(
            {
                "bare_fps": bare_fps,
                "files_fps": files_fps,
                "camera_fps": camera_fps,
                "fraction_of_limit": camera_fps / limit_fps,
            }
        )
    return {name: round(median(result[name] for result in rounds), 2) for name in rounds[0]}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--stack", dest="camera_stack", choices=CAMERA_STACKS, default="pylon")
    parser.add_argument("--size", type=parse_size, default=TYPICAL_SIZE)
    parser.add_argument("--recipe", default="starter")
    parser.add_argument("--rounds", dest="round_count", type=int, default=3)
    parser.add_argument("--seconds", dest="duration_s", type=float, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(measure_camera(Path(directory), **vars(options))))


if __name__ == "__main__":
    main()
