"""Measure the normality check on a dataset: its false alarms, the drawn faults that it catches, and its cost.

Usage: python -m benchmarks.normality DATASET
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import median

import cv2
import numpy as np

from flawline.datasets.annotated_images import load_annotated_images
from flawline.datasets.labelled import load_dataset
from flawline.inspection.bands import Band
from flawline.inspection.image_quality import check_band_quality
from flawline.inspection.normality.checker import NormalityChecker
from flawline.inspection.product_roi import ProductRoi
from flawline.protocol.events import GOOD
from flawline.recipe.segmentation import SegmentationSettings
from flawline.training.imaging_profile import fit_imaging_profile
from flawline.training.normality import NormalityTrainer
from flawline.training.options import TrainingOptions
from flawline.training.selection.cross_validation import CrossValidation

FAULTY_IMAGE_COUNT = 10
TIMED_ROUND_COUNT = 200


def cover_lower_rows(image):
    image[int(0.7 * len(image)) :] = np.median(image, axis=(0, 1))
    return image


def cover_lower_rows_with_noise(image):
    first_row = int(0.7 * len(image))
    noise = np.random.default_rng(0).normal(0, 2, image[first_row:].shape)
    image[first_row:] = (np.median(image, axis=(0, 1)) + noise).clip(0, 255)
    return image


def blur_lower_rows(image):
    first_row = int(0.7 * len(image))
    image[first_row:] = cv2.GaussianBlur(image, (0, 0), 6)[first_row:]
    return image


def draw_disc(image):
    height, width = image.shape[:2]
    colour = np.atleast_1d(np.median(image, axis=(0, 1))).tolist()
    return cv2.circle(image, (width // 2, height // 2), min(height, width) // 4, colour, cv2.FILLED)


def replace_with_noise(image):
    return np.random.default_rng(0).normal(image.mean(), 4, image.shape).clip(0, 255).astype(np.uint8)


DRIFTS = {f"light_{gain:.0%}": partial(cv2.convertScaleAbs, alpha=gain) for gain in (1, 0.8, 1.2)}
FAULTS = {
    "covered": cover_lower_rows,
    "covered_with_noise": cover_lower_rows_with_noise,
    "blurred": blur_lower_rows,
    "disc": draw_disc,
    "noise": replace_with_noise,
}


def is_flagged(settings, image):
    """Return whether the limits or the normality check keep `image` from being `ok`."""
    band = Band.from_image(image)
    roi = ProductRoi.from_image(band.image, settings)
    _, cause = check_band_quality(band, roi, settings)
    normality = NormalityChecker(settings).check_band(band, roi, cause)
    return bool(normality.cause or normality.fallback_cause) or normality.runs is not None


def measure_ms_per_megapixel(settings, image):
    checker = NormalityChecker(settings)
    band = Band.from_image(image)
    roi = ProductRoi.from_image(band.image, settings)
    durations_s = []
    for _ in range(TIMED_ROUND_COUNT):
        start_s = time.perf_counter()
        checker.check_band(band, roi, None)
        durations_s.append(time.perf_counter() - start_s)
    return round(1e9 * median(durations_s) / band.image.size, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    images = load_annotated_images(load_dataset(parser.parse_args().dataset), seed=0, threads=1)
    profile = fit_imaging_profile(images, "product")
    folds = CrossValidation(images, profile, TrainingOptions(60, threads=1)).folds
    trainer = NormalityTrainer(images, profile.edges, folds)
    recipe = profile.build_recipe(SegmentationSettings(nodes=()), None, {})
    fold_settings = {fold: trainer.add_check(recipe, fold).settings for fold in set(folds)}
    pairs = zip(folds, images, strict=True)
    good = [(fold_settings[fold], annotated.pixels) for fold, annotated in pairs if annotated.label == GOOD]
    result = {"good_images": len(good)}
    for name, alter_image in (DRIFTS | FAULTS).items():
        selected = good[:FAULTY_IMAGE_COUNT] if name in FAULTS else good
        result[name] = sum(is_flagged(settings, alter_image(image.copy())) for settings, image in selected)
    print(json.dumps(result | {"ms_per_megapixel": measure_ms_per_megapixel(*good[0])}))


if __name__ == "__main__":
    main()
