"""Which detectors to try for a dataset, and how to divide the time between them."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import cv2
import numpy as np

from flawline.common.errors import require_extra
from flawline.datasets.annotated_images import AnnotatedImage, LabelledCrop
from flawline.protocol.events import GOOD
from flawline.training.augmentation.phase_slips import has_periodic_texture
from flawline.training.cgp.evolved_graph_trainer import EvolvedGraphTrainer
from flawline.training.detector_trainer import DetectorTrainer
from flawline.training.networks.distance_features import (
    MAX_GLOBAL_IMAGE_COUNT,
    GlobalFeatures,
    LocalFeatures,
)
from flawline.training.networks.feature_distance import FeatureDistanceTrainer
from flawline.training.networks.network_trainer import PRETRAINED, SMALL, Downscale, NetworkTrainer, PhaseSlipTrainer
from flawline.training.networks.weights import REGION_BACKBONE, Weights, is_mobilenet
from flawline.training.options import TrainingOptions
from flawline.training.selection.cross_validation import FOLD_COUNT

DOWNSCALES: tuple[Downscale, ...] = (1, 2, 4, 8, 16)
THIN_DEFECT_PERCENTILE = 25
MIN_THICKNESS_PX = 5
MIN_SIDE_PX = 200
"""Images are downscaled only while thin defects and the shorter image side keep these sizes."""
BOX_THICKNESS_RATIO = 3
"""A box is assumed to be this many times as thick as the defect in it."""
BROAD_THICKNESS_PX = 48
MIN_BROAD_FRACTION = 0.15
"""If this fraction of the defects is broad at the main resolution, half that resolution is tried too."""
MIN_SCREENED_MEGAPIXELS = 0.4
"""The networks process a smaller frame in a few milliseconds, which needs no screen."""
MIN_COMPETING_S = 25
"""A further detector is not worth trying with less time than this on two workers."""
SMALL_WEIGHT = 2.0
PRETRAINED_WEIGHT = 3.0
BROAD_WEIGHT = 2.5
GRAPH_WEIGHT = 0.6
SCREEN_WEIGHT = 1.1
"""The weights divide the time budget."""
SLIP_BUDGET_FRACTION = 0.15
MAX_FEW_DEFECTIVE_IMAGES = FOLD_COUNT
"""One per fold cannot show which resolution, architecture or screen would also find the classes that they lack."""
MAX_OUTNUMBERED_DEFECTIVE_IMAGES = 12
MIN_GOOD_IMAGES_PER_DEFECTIVE = 4
"""So many defective images still count as few if the good ones outnumber them by this factor."""
MIN_GOOD_PART_COUNT = 2
MIN_DISTANCE_MEAN_SIDE_PX = 160
MIN_DISTANCE_SIDE_PX = 100
DISTANCE_DOWNSCALES: tuple[Downscale, ...] = (4, 2)
"""Local features take the first that leaves the geometric mean of the sides, and the shorter side, so long."""
MAX_GLOBAL_ASPECT_RATIO = 4
MAX_GLOBAL_PIXEL_COUNT = 2_000_000
"""A longer image shows a web. In a larger one, a cell of the global features' grid would exceed most defects."""
GLOBAL_PASS_COUNT = 3
"""How often teaching inspects each image with the feature-distance model."""
MAX_GLOBAL_BUDGET_FRACTION = 0.4

log = logging.getLogger(__name__)


class PlannedTrainer(NamedTuple):
    """A trainer with its relative part of the time budget."""

    trainer: DetectorTrainer
    weight: float


class TrainingPlan(NamedTuple):
    """The trainers in the order in which they run, and the weight of the search for a screen, or 0."""

    trainers: list[PlannedTrainer]
    screen_weight: float = 0
    distance_trainer: FeatureDistanceTrainer | None = None
    """Its model becomes a further branch of the winner. It takes a few seconds, whatever the budget."""
    slip_trainer: PhaseSlipTrainer | None = None
    """Its networks become a further branch of the winner. It gets `SLIP_BUDGET_FRACTION` of the time budget."""


def plan_trainers(
    images: Sequence[AnnotatedImage],
    weights: Weights,
    feedback_crops: Sequence[LabelledCrop],
    options: TrainingOptions,
    load_transformer: Callable[[], Weights] | None = None,
) -> TrainingPlan:
    """Return the trainers that apply to `images`, which have annotations or are all good.

    `load_transformer` returns the weights for `GlobalFeatures`, and is called only if those suit `images`.
    """
    max_cost = options.compute_cost_budget(images) if options.min_speed else None
    graph_trainer = EvolvedGraphTrainer(weights, feedback_crops, max_cost)
    if options.fine_tune:
        require_extra("torch", "torch", "--fine-tune")
    if options.fine_tune is False or not find_spec("torch"):
        return TrainingPlan([PlannedTrainer(graph_trainer, 1)])

    if _has_few_defects(images) and (max_cost or math.inf) >= SMALL.cost_ms_per_mpx:
        trainer = NetworkTrainer(SMALL, 1, weights, feedback_crops, has_few_defects=True)
        return _plan_supplements(trainer, images, load_transformer, max_cost or math.inf, options)

    thicknesses = np.array([_measure_thickness(image) for image in images if image.annotations])
    level = _choose_downscale_level(images, thicknesses)
    downscale = DOWNSCALES[level]
    is_broad = thicknesses >= BROAD_THICKNESS_PX * downscale
    has_broad_defects = bool(is_broad.any() and is_broad.mean() >= MIN_BROAD_FRACTION)
    architecture = PRETRAINED if is_mobilenet(weights) else SMALL

    trainers = [PlannedTrainer(NetworkTrainer(SMALL, downscale, weights, feedback_crops), SMALL_WEIGHT)]
    is_too_slow = max_cost is not None and SMALL.cost_ms_per_mpx / downscale**2 > max_cost
    if is_too_slow and not options.fine_tune:
        trainers.append(PlannedTrainer(graph_trainer, SMALL_WEIGHT + PRETRAINED_WEIGHT))
    required_count = len(trainers)
    if len(thicknesses):  # without real defects, cross-validation has nothing to compare detectors by
        if architecture == PRETRAINED:
            trainers.append(
                PlannedTrainer(NetworkTrainer(PRETRAINED, downscale, weights, feedback_crops), PRETRAINED_WEIGHT)
            )
        if has_broad_defects:
            broad_trainer = NetworkTrainer(architecture, DOWNSCALES[level + 1], weights, feedback_crops)
            trainers.append(PlannedTrainer(broad_trainer, BROAD_WEIGHT))
        if not is_too_slow and not options.fine_tune:
            trainers.append(PlannedTrainer(graph_trainer, GRAPH_WEIGHT))
    megapixels = np.mean([image.image.size for image in images]) / 1e6 / downscale**2
    needs_screen = is_too_slow or (megapixels >= MIN_SCREENED_MEGAPIXELS and not has_broad_defects)
    plan = TrainingPlan(trainers, SCREEN_WEIGHT if needs_screen and len(thicknesses) else 0)
    return _drop_underfunded(plan, required_count, options)


def _plan_supplements(
    trainer: NetworkTrainer,
    images: Sequence[AnnotatedImage],
    load_transformer: Callable[[], Weights] | None,
    max_cost: float,
    options: TrainingOptions,
) -> TrainingPlan:
    """Return the plan for `trainer`, with the further branches that suit `images` and fit within `max_cost`."""
    spare_cost = max_cost - SMALL.cost_ms_per_mpx
    distance_trainer = _plan_local_distance(images, trainer.weights, spare_cost)
    if distance_trainer and load_transformer:
        distance_trainer = _plan_global_distance(images, load_transformer, spare_cost, options) or distance_trainer
    spare_cost -= distance_trainer.features.cost_ms_per_mpx if distance_trainer else 0
    slip_trainer = None
    if spare_cost >= SMALL.cost_ms_per_mpx and has_periodic_texture(images):
        slip_trainer = PhaseSlipTrainer(SMALL, 1, trainer.weights, has_few_defects=True)
    return TrainingPlan([PlannedTrainer(trainer, 1)], distance_trainer=distance_trainer, slip_trainer=slip_trainer)


def _has_few_defects(images: Sequence[AnnotatedImage]) -> bool:
    """Return whether the detector must be learnt mainly from the good images."""
    good_images = [image for image in images if image.label == GOOD]
    defective_count = len(images) - len(good_images)
    # With two good parts, the training images of every fold include one.
    has_good_parts = len({image.group for image in good_images}) >= MIN_GOOD_PART_COUNT
    outnumbered_count = min(len(good_images) // MIN_GOOD_IMAGES_PER_DEFECTIVE, MAX_OUTNUMBERED_DEFECTIVE_IMAGES)
    max_defective_count = max(MAX_FEW_DEFECTIVE_IMAGES, outnumbered_count) if has_good_parts else 0
    return defective_count <= max_defective_count


def _plan_global_distance(
    images: Sequence[AnnotatedImage], load_transformer: Callable[[], Weights], max_cost: float, options: TrainingOptions
) -> FeatureDistanceTrainer | None:
    """Return the trainer with global features, or None if they do not suit `images`, the speed or the budget."""
    height, width = np.median([image.image.shape for image in images], axis=0).tolist()
    fitted_image_count = (FOLD_COUNT + 1) * min(len(images), MAX_GLOBAL_IMAGE_COUNT)
    run_count = GLOBAL_PASS_COUNT * len(images) + fitted_image_count
    features = GlobalFeatures((height, width), weights={})
    duration_s = run_count * features.cost_ms_per_image / 1000 / options.threads
    is_suitable = (
        max(height / width, width / height) <= MAX_GLOBAL_ASPECT_RATIO
        and height * width <= MAX_GLOBAL_PIXEL_COUNT
        and features.cost_ms_per_mpx <= max_cost
        and (options.generations or duration_s <= MAX_GLOBAL_BUDGET_FRACTION * options.budget_s)
    )
    if is_suitable and (weights := load_transformer()):
        return FeatureDistanceTrainer(replace(features, weights=weights))
    return None


def _plan_local_distance(
    images: Sequence[AnnotatedImage], weights: Weights, max_cost: float
) -> FeatureDistanceTrainer | None:
    """Return the trainer at the resolution that suits `images`, or None with a warning if it cannot be used."""
    shorter_side, longer_side = np.median([sorted(image.image.shape) for image in images], axis=0)
    max_downscale = min(
        math.sqrt(shorter_side * longer_side) / MIN_DISTANCE_MEAN_SIDE_PX, shorter_side / MIN_DISTANCE_SIDE_PX
    )
    downscale = next((downscale for downscale in DISTANCE_DOWNSCALES if downscale <= max_downscale), DOWNSCALES[0])
    trainer = FeatureDistanceTrainer(LocalFeatures(downscale, weights))
    if is_mobilenet(weights) and trainer.features.cost_ms_per_mpx <= max_cost:
        return trainer
    cause = "--min-speed excludes it" if is_mobilenet(weights) else f"it needs the weights of {REGION_BACKBONE}"
    log.warning("The recipe will have no %s, because %s, and may miss broad defects.", trainer.name, cause)
    return None


def _drop_underfunded(plan: TrainingPlan, required_count: int, options: TrainingOptions) -> TrainingPlan:
    """Drop the last optional trainers until each has enough time to be a serious competitor."""
    trainers = list(plan.trainers)
    worker_seconds = options.budget_s * min(options.workers.worker_count, FOLD_COUNT) / 2
    while len(trainers) > required_count:
        total_weight = plan.screen_weight + sum(weight for _, weight in trainers)
        # With `generations`, the result must not depend on the budget or the number of workers.
        fixed_length_s = options.generations or 0
        if (fixed_length_s or worker_seconds) * trainers[-1].weight / total_weight >= MIN_COMPETING_S:
            break
        trainers.pop()
    return plan._replace(trainers=trainers)


def _measure_thickness(annotated: AnnotatedImage) -> float:
    """Return the diameter in pixels of the largest disc that fits into one of the image's defects."""
    distances = cv2.distanceTransform(np.pad(annotated.render_mask(), 1), cv2.DIST_L2, 3)
    return 2 * float(distances.max()) / (BOX_THICKNESS_RATIO if annotated.has_boxes else 1)


def _choose_downscale_level(images: Sequence[AnnotatedImage], thicknesses: np.ndarray) -> int:
    """Return an index into `DOWNSCALES`, below the last."""
    if not len(thicknesses):
        return 0
    thickness = np.percentile(thicknesses, THIN_DEFECT_PERCENTILE)
    side = np.median([min(image.image.shape) for image in images])
    max_downscale = min(thickness / MIN_THICKNESS_PX, side / MIN_SIDE_PX)
    return sum(downscale <= max_downscale for downscale in DOWNSCALES[1:-1])
