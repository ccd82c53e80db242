"""The rows of `bench` for training on synthetic images, and for the stages of a trained recipe."""

import json
import shutil
import subprocess
import sys
from functools import cache

from benchmarks import inference
from benchmarks.harness import NO_SIZES, Cell, Row, format_duration, measure_process, read_images, run_flawline
from benchmarks.rows_commands import build_command_row, compare_command
from benchmarks.synthetic_images import make_image, write_image_sequence
from flawline.inspection.loading import load_recipe
from flawline.training.demo import write_synthetic_dataset
from tests.support.processes import FLAWLINE_COMMAND

CLASS_COUNT = 7
"""The number of classes in a synthetic dataset, including `good`."""
TYPICAL_IMAGE_COUNT = 35
GENERATION_COUNT = 40


def ensure_annotated_dataset(directory, image_count=TYPICAL_IMAGE_COUNT, seed=1):
    """Return the directory of a synthetic dataset with masks. Rows share it, so it is created beside `directory`."""
    dataset_directory = directory.parent / f"annotated-{image_count}-{seed}"
    if not dataset_directory.exists():
        write_synthetic_dataset(dataset_directory, seed, per_class=image_count // CLASS_COUNT)
    return dataset_directory


def write_classified_dataset(directory, image_count):
    """Write a dataset of two classes without masks, and return its directory."""
    dataset_directory = directory / "classified"
    for label, defect_count in (("good", 0), ("spot", 1)):
        seeds = [2 * index + defect_count for index in range(image_count // 2)]
        write_image_sequence(dataset_directory / label, [make_image(200, 200, defect_count, seed) for seed in seeds])
    return dataset_directory


@cache
def teach_web_recipe(scratch_directory, image_count):
    """Teach the synthetic web once for all rows, and return the recipe's directory and the command's cell."""
    directory = scratch_directory / f"taught-{image_count}"
    directory.mkdir()
    dataset_directory = ensure_annotated_dataset(directory, image_count)
    arguments = ["teach", dataset_directory, "--out", "recipe", "--generations", GENERATION_COUNT, "--force"]
    duration_s, peak_mb = measure_process([*FLAWLINE_COMMAND, *arguments], directory)
    return directory / "recipe", Cell(format_duration(duration_s), peak_mb=peak_mb)


def load_web_recipe(directory):
    """Return the recipe that the typical cell of the `teach` row teaches."""
    recipe_directory, _ = teach_web_recipe(directory.parent, TYPICAL_IMAGE_COUNT)
    return load_recipe(recipe_directory)


def run_benchmark(module_name, *arguments):
    """Run a benchmark module in a new process, and return the JSON object on its last line."""
    command = [sys.executable, "-m", f"benchmarks.{module_name}", *map(str, arguments)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def measure_teach(directory, image_count):
    _, cell = teach_web_recipe(directory.parent, image_count)
    return cell


def measure_train(directory, image_count):
    return compare_command(directory, ["train", write_classified_dataset(directory, image_count), "--out", "recipe"])


def measure_evolve(directory, _size):
    """Return a cell with both MCCs. It has a speedup only if `evolve` reaches the baseline's MCC."""
    for seed, split in enumerate(("train", "test"), 1):
        shutil.copytree(ensure_annotated_dataset(directory, seed=seed), directory / split)
    result = run_benchmark("cgp_search", directory, "fuzzball", 1)
    speedup = result["baseline_s"] / result["seconds"] if result["mcc"] >= result["baseline_mcc"] else None
    return Cell(f"MCC {result['mcc']:.2f} against {result['baseline_mcc']:.2f}", speedup)


def measure_optimize(directory, _size):
    flags = "--generations", 4, "--sequence-count", 2, "--finalists", 1, "--updates", 20
    result = run_benchmark("preprocessing", write_classified_dataset(directory, 64), *flags)
    return Cell(f"{result['candidates_per_minute']:,.0f} per minute", result["speedup"])


def measure_study(directory, _size):
    bounds_path = directory / "bounds.yaml"
    bounds_path.write_text("population: 10\ngenerations: 2\nfinalists: 1\nupdates: 20\n")
    flags = "--sizes", 8, "--splits", 2, "--bounds", bounds_path, "--side", 32
    return compare_command(directory, ["study", write_classified_dataset(directory, 40), *flags])


def measure_taught_graph(directory, _size):
    dataset_directory = ensure_annotated_dataset(directory)
    flags = "--generations", GENERATION_COUNT, "--no-fine-tune", "--force"
    run_flawline("teach", dataset_directory, "--out", directory / "graph", *flags)
    nodes = load_recipe(directory / "graph").settings.segmentation.nodes
    result = inference.measure_graph(nodes, read_images(dataset_directory / "images"))
    return Cell(f"{result['megapixels_per_s']:,} Mpx/s", result["speedup"])


def measure_taught_cnn(directory, batch_size):
    result = inference.measure_classifier(load_web_recipe(directory), make_image(64, 64, 1), batch_size)
    return Cell(format_duration(result["crop_ms"] / 1000), result["speedup"])


def measure_clustering_batch(directory, _size):
    result = run_benchmark("clustering", "speed", ensure_annotated_dataset(directory, 70))
    return Cell(format_duration(result["batch_ms"] / 1000), result["speedup"])


def build_rows():
    return [
        Row(f"`teach`, {GENERATION_COUNT} generations, images", "", (14, TYPICAL_IMAGE_COUNT, 350), measure_teach),
        Row("`train`, images", "", (16, 160, 1600), measure_train),
        Row("`evolve`", "`plain_cgp`", NO_SIZES, measure_evolve),
        Row("`optimize`, candidates", "CNN per candidate", NO_SIZES, measure_optimize),
        Row("`study`, minimal settings", "", NO_SIZES, measure_study),
        build_command_row("`demo --frames 1`", ["demo", "--frames", 1]),
        Row("Taught graph", "OpenCV per node", NO_SIZES, measure_taught_graph),
        Row("CNN per crop, batch size", "ResNet-18", (1, 4, 32), measure_taught_cnn),
        Row("Clustering, one batch", "scikit-learn", NO_SIZES, measure_clustering_batch),
    ]
