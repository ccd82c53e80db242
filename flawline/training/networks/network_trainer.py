"""The `DetectorTrainer` of segmentation networks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from flawline.classifier.segmentation_network import MAX_LOGIT
from flawline.common.workers import WorkerPool
from flawline.datasets.annotated_images import AnnotatedImage, LabelledCrop
from flawline.protocol.events import GOOD
from flawline.recipe.detector import BranchMethod, BranchSettings, DetectorSettings
from flawline.recipe.model import Recipe
from flawline.recipe.segmentation import SegmentationSettings
from flawline.training.augmentation.patch_sampler import PatchSampler
from flawline.training.augmentation.phase_slips import PhaseSlipSampler
from flawline.training.classifiers.region_examples import fit_region_classifier
from flawline.training.imaging_profile import ImagingProfile
from flawline.training.networks.ensembles import BACKGROUND_PEAK_LOGIT, merge_recipes
from flawline.training.networks.weights import Weights
from flawline.training.options import SEEDS_PER_RUN, TrainingEffort

type Downscale = Literal[1, 2, 4, 8, 16]

INITIAL_THRESHOLD = 1.5
SMOOTHED_INITIAL_THRESHOLD = 1.0
"""Cross-validation can lower a threshold by only 1.5, and smoothed logits have lower peaks."""
INITIAL_ENSEMBLE_RANGE = (BACKGROUND_PEAK_LOGIT, float(MAX_LOGIT))
"""Cross-validation scores the ensemble's mean wherever a threshold could later lie."""


@dataclass(frozen=True)
class Architecture:
    """The properties of one of the networks in `segmentation_models`."""

    name: str
    context_px: int
    cost_ms_per_mpx: float
    stage_rate_factor: float


SMALL = Architecture(name="small", context_px=80, cost_ms_per_mpx=20.0, stage_rate_factor=1.0)
PRETRAINED = Architecture(name="pretrained", context_px=192, cost_ms_per_mpx=30.0, stage_rate_factor=0.3)


@dataclass(frozen=True)
class NetworkTrainer:
    """Trains networks for each fold, and delivers their ensemble with a classifier that names its regions."""

    architecture: Architecture
    downscale: Downscale
    weights: Weights
    """The backbone of the classifier and of the pretrained architecture."""
    feedback_crops: Sequence[LabelledCrop] = ()
    has_few_defects: bool = False
    """Whether the annotated defects are too few to stand for all that can occur, so that synthetic ones prevail."""

    method: ClassVar[BranchMethod] = "segmentation"

    @property
    def name(self) -> str:
        resolution = "full" if self.downscale == 1 else f"1/{self.downscale}"
        return f"{self.architecture.name} network at {resolution} resolution"

    def fit(self, images: Sequence[AnnotatedImage], profile: ImagingProfile, effort: TrainingEffort) -> Recipe:
        from flawline.training.networks.logit_smoothing import ADDED_CONTEXT_PX  # torch is optional and slow to import

        architecture = self.architecture
        channel_count: Literal[1, 3] = 3 if profile.input == "colour" else 1
        networks = self._train_models(images, profile, channel_count, effort)
        branch = BranchSettings(
            networks=tuple(networks),
            channels=channel_count,
            downscale=self.downscale,
            stride=4,
            context_px=architecture.context_px + (ADDED_CONTEXT_PX if self.has_few_defects else 0),
            normalization="mean",
            threshold=SMOOTHED_INITIAL_THRESHOLD if self.has_few_defects else INITIAL_THRESHOLD,
            ensemble_range=INITIAL_ENSEMBLE_RANGE,
            cost_ms_per_mpx=architecture.cost_ms_per_mpx / self.downscale**2,
            method=self.method,
        )
        return profile.build_recipe(
            segmentation=SegmentationSettings(nodes=(), min_area=1),
            history=None,
            networks=networks,
            detector=DetectorSettings((branch,)),
        )

    def _train_models(
        self, images: Sequence[AnnotatedImage], profile: ImagingProfile, channel_count: int, effort: TrainingEffort
    ) -> dict[str, bytes]:
        """Return the ONNX models of one fold, by name."""
        sampler = PatchSampler(images, profile.edges, self.downscale, effort.seed, self.has_few_defects)
        efforts = _split_effort(effort) if self.has_few_defects else [effort]
        return {
            f"{self.architecture.name}-{self.downscale}x-{one.seed}": self._train_model(sampler, channel_count, one)
            for one in efforts
        }

    def _train_model(self, sampler: PatchSampler, channel_count: int, effort: TrainingEffort) -> bytes:
        """Train one network, and return it as an ONNX model."""
        from torch.nn import Sequential

        from flawline.training.networks import segmentation_models as models
        from flawline.training.networks.logit_smoothing import LogitSmoothing
        from flawline.training.networks.segmentation_training import train_network

        if self.architecture == PRETRAINED:
            network = models.build_pretrained_network(channel_count, self.weights, effort.seed)
        else:
            network = models.build_small_network(channel_count, effort.seed)
        train_network(network, sampler, self.architecture.stage_rate_factor, effort)
        if self.has_few_defects:
            network = Sequential(network, LogitSmoothing())
        return models.export_network(network, channel_count)

    def finalize(
        self,
        fold_recipes: Sequence[Recipe],
        images: Sequence[AnnotatedImage],
        profile: ImagingProfile,
        effort: TrainingEffort,
        workers: WorkerPool,
    ) -> Recipe:
        # The first network scans the image. A class with few parts is held out in the first folds, so the last fold's
        # network has seen the most classes.
        recipe = merge_recipes(fold_recipes[::-1])
        if not self.feedback_crops and not any(image.annotations for image in images):
            return recipe
        return fit_region_classifier(
            images, recipe, self.weights, effort.seed, workers.worker_count, self.feedback_crops
        )


class PhaseSlipTrainer(NetworkTrainer):
    """Trains a network that finds only phase slips.

    A change of the line's speed resembles one. In a branch of their own, such a change in a good image raises only
    this threshold, and not that for all other defects.
    """

    method: ClassVar[BranchMethod] = "phase_slip"

    @property
    def name(self) -> str:
        return "phase-slip network"

    def _train_models(
        self, images: Sequence[AnnotatedImage], profile: ImagingProfile, channel_count: int, effort: TrainingEffort
    ) -> dict[str, bytes]:
        good_images = [image for image in images if image.label == GOOD]
        sampler = PhaseSlipSampler(good_images, profile.edges, self.downscale, effort.seed)
        return {f"phase-slip-{effort.seed}": self._train_model(sampler, channel_count, effort)}


def _split_effort(effort: TrainingEffort) -> list[TrainingEffort]:
    """Return the efforts of two networks that share the time of one.

    Where the good images alone set the threshold, one network's chance response would raise it, although the delivered
    ensemble does not share that response. The mean of two is closer to the ensemble.
    """
    generations = effort.generations and math.ceil(effort.generations / 2)
    half = replace(effort, duration_s=effort.duration_s / 2, generations=generations)
    return [half, replace(half, seed=effort.seed + SEEDS_PER_RUN // 2)]
