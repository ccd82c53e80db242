"""The rows of `bench` for the network detector, the normality check, and a station that inspects parts."""

import json
import shutil
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from benchmarks import parts
from benchmarks.harness import (
    EPHEMERAL_ENDPOINT,
    Cell,
    Row,
    format_duration,
    format_frame_rate,
    measure_interleaved,
    run_flawline,
    write_config,
)
from benchmarks.rows_commands import compare_calls
from benchmarks.rows_daemon import AREA_SIZES, LINE_SIZES, compare_on_images
from benchmarks.rows_training import load_web_recipe
from benchmarks.synthetic_images import (
    CACHE_EXCEEDING_PIXEL_COUNT,
    TYPICAL_SIZE,
    make_image,
    make_images,
    parse_size,
    write_image_sequence,
)
from flawline.acquisition.synthetic import Web, WebSettings
from flawline.datasets.annotated_images import AnnotatedImage
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe
from flawline.protocol.events import GOOD
from flawline.training.imaging_profile import fit_imaging_profile
from flawline.training.normality import NormalityTrainer
from tests.support.opencv_loops import segment_plain

TAUGHT_SIZES = ("1024×64", *LINE_SIZES[1:])
NORMALITY_SIZES = ("256×256", TYPICAL_SIZE, "16384×640")
NORMALITY_FOLDS = np.arange(12) % 3
ARCHIVE_RUN_PIXELS = 1_000_000_000
MAX_ARCHIVE_RUN_FRAMES = 5000


@cache
def make_web_frames(size):
    """Return consecutive frames of the synthetic web, which has about one flaw in 256 rows."""
    width, height = parse_size(size)
    web = Web(WebSettings(seed=99, width=width, rows=height))
    image_count = CACHE_EXCEEDING_PIXEL_COUNT // (width * height) + 1
    return [web.image(index * height, height) for index in range(image_count)]


def compare_on_web(directory, size, recipe, baseline):
    """Return the cell for the daemon with `recipe`, without its normality check, which refuses other widths."""
    recipe.replace_settings(normality=None).save(directory / "recipe")
    return compare_on_images(directory, make_web_frames(size), baseline=baseline, recipe="recipe", mode="line")


def measure_taught_recipe(directory, size):
    return compare_on_web(directory, size, load_web_recipe(directory), segment_plain)


def measure_network_detector(directory, size):
    """Return the cell for the daemon without a screen, against the reference network at the same resolution."""
    from benchmarks import reference_network  # imports torch

    recipe = load_web_recipe(directory)
    recipe = recipe.replace_settings(segmentation=replace(recipe.settings.segmentation, nodes=()))
    downscale = min(branch.downscale for branch in recipe.settings.detector.branches)
    baseline = partial(reference_network.label_regions, reference_network.open_session(), downscale)
    return compare_on_web(directory, size, recipe, baseline)


def measure_normality_check(_directory, size):
    """Return the cell for inspecting a good image with the graph of `starter`, with and without the check."""
    width, height = parse_size(size)
    images = [
        AnnotatedImage(GOOD, make_image(width, height, defect_count=0, seed=index), annotations=[], group=index)
        for index in range(len(NORMALITY_FOLDS))
    ]
    profile = fit_imaging_profile(images, "product")
    recipe = profile.build_recipe(load_recipe("starter").settings.segmentation, None, {})
    checked_recipe = NormalityTrainer(images, profile.edges, NORMALITY_FOLDS).add_check(recipe)
    inspect_with_check = partial(Inspector(checked_recipe).inspect_image, images[0].image)
    assert checked_recipe.settings.normality
    assert inspect_with_check().verdict == "ok"
    return compare_calls(inspect_with_check, partial(Inspector(recipe).inspect_image, images[0].image))


def measure_image_archive(directory, size):
    """Return the cell for the daemon on parts that are all rejects, with and without the archive of their images."""
    images = make_images(size)
    config = {
        "source": f"files:{write_image_sequence(directory / 'images', images)}",
        "recipe": "starter",
        "loops": 0,
        "frames": min(ARCHIVE_RUN_PIXELS // images[0].size, MAX_ARCHIVE_RUN_FRAMES),
        "data_dir": "data",
        "publish": EPHEMERAL_ENDPOINT,
    }

    def measure_frame_s(retention):
        shutil.rmtree(directory / "data", ignore_errors=True)
        config_path = write_config(directory / "line.toml", config | {"retention": retention})
        return images[0].size / 1e6 / json.loads(run_flawline("run", config_path))["megapixels_per_s"]

    frame_s, speedup = measure_interleaved(partial(measure_frame_s, {}), partial(measure_frame_s, parts.NO_ARCHIVE))
    return Cell(format_frame_rate(1 / frame_s), speedup)


def measure_slowest_station_page(directory, part_count):
    latencies = parts.measure_latency(directory, part_count, request_count=1)
    return Cell(format_duration(max(latency["first_ms"] for latency in latencies.values()) / 1000))


def build_rows():
    return [
        Row("`run`, taught recipe", "`plain`", TAUGHT_SIZES, measure_taught_recipe),
        Row("`run`, network on every pixel", "Reference network", TAUGHT_SIZES, measure_network_detector),
        Row("Normality check, one image", "Without the check", NORMALITY_SIZES, measure_normality_check),
        Row("`run`, image archive", "Without the archive", AREA_SIZES, measure_image_archive),
        Row("`dashboard`, parts: slowest page", "", (10_000, 100_000, 1_000_000), measure_slowest_station_page),
    ]
