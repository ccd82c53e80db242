"""Cross-validated detectors, their combinations, and the choice between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from flawline.inspection.detector_factory import create_detector
from flawline.recipe.model import Recipe
from flawline.training.detector_trainer import DetectorTrainer
from flawline.training.networks.ensembles import merge_recipes, raise_thresholds
from flawline.training.selection.cross_validation import CrossValidation
from flawline.training.selection.thresholds import MAX_MARGIN, OutOfFoldScores, fit_operating_point, unite_scores

MIN_LOSS_GAIN = 0.02
MIN_GAINED_IMAGES = 1.5
"""A difference between two candidates that is below either of these is treated as chance."""
MIN_IMAGE_COUNT = 10
OUTLIER_RANGE_COUNT = 1.5
"""An outlier lies this many interquartile ranges above the upper quartile."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A detector for each fold, at the thresholds that cross-validation chose."""

    name: str
    trainer: DetectorTrainer
    fold_recipes: Sequence[Recipe]
    scores: OutOfFoldScores
    """Relative to those thresholds."""
    loss: float
    threshold_steps: float = 0
    """How far the threshold was raised from the trainer's."""

    @property
    def downscales(self) -> set[int]:
        """The resolutions of its network branches. Empty if it has none."""
        detector = self.fold_recipes[0].settings.detector
        return {branch.downscale for branch in detector.branches} if detector else set()

    @property
    def initial_scores(self) -> OutOfFoldScores:
        """The scores at the trainer's threshold. A search starts there, since no lower margins are known."""
        return self.scores.raise_threshold(-self.threshold_steps)

    @cached_property
    def cost_ms_per_mpx(self) -> float:
        """The detector's estimated run time on one core."""
        detector = create_detector(self.fold_recipes[0])
        return detector.cost_ms_per_mpx if detector else 0

    @property
    def recall(self) -> float | None:
        """The fraction of defective images that exceed the threshold, or None if there are none."""
        margins = self.scores.hit_margins[self.scores.is_defective]
        return float((margins > 0).mean()) if len(margins) else None

    @property
    def false_alarm_rate(self) -> float | None:
        """The fraction of good images that exceed the threshold, or None if there are none."""
        margins = self.scores.false_margins[~self.scores.is_defective]
        return float((margins > 0).mean()) if len(margins) else None

    def replace_settings(self, **changes: object) -> Candidate:
        """Return a copy with these recipe settings in every fold."""
        return replace(self, fold_recipes=[recipe.replace_settings(**changes) for recipe in self.fold_recipes])


def calibrate_candidate(
    name: str, trainer: DetectorTrainer, fold_recipes: Sequence[Recipe], validation: CrossValidation
) -> Candidate:
    """Score `fold_recipes` on their held-out images, and return them at the best threshold."""
    scores = validation.score_held_out(fold_recipes)
    (steps,), loss = fit_operating_point([scores], validation.options.false_alarm_rate)
    return Candidate(
        name=name,
        trainer=trainer,
        fold_recipes=[_raise_threshold(recipe, steps) for recipe in fold_recipes],
        scores=scores.raise_threshold(steps),
        loss=loss,
        threshold_steps=steps,
    )


def unite_candidates(first: Candidate, second: Candidate, false_alarm_rate: float) -> Candidate:
    """Return a detector with the branches of both, which share `false_alarm_rate` as is best."""
    thresholds, loss = fit_operating_point([first.initial_scores, second.initial_scores], false_alarm_rate)
    return _unite_at_thresholds((first, second), thresholds, loss)


def unite_on_good_images(members: Sequence[Candidate], false_alarm_rate: float) -> Candidate:
    """Return a detector with the branches of all `members`, each at a threshold that only the good images determine.

    A few annotated classes therefore cannot raise the threshold of the branch that would find the others.
    """
    good_scores = [_select_good_scores(member.initial_scores, false_alarm_rate) for member in members]
    thresholds = [fit_operating_point([scores], false_alarm_rate).thresholds[0] for scores in good_scores]
    return _unite_at_thresholds(members, thresholds, min(member.loss for member in members))


def _unite_at_thresholds(members: Sequence[Candidate], thresholds: Sequence[float], loss: float) -> Candidate:
    first, *others = members
    shifts = [threshold - member.threshold_steps for threshold, member in zip(thresholds, members, strict=True)]
    return Candidate(
        name=f"{first.name}, with {' and '.join(other.name for other in others)}",
        trainer=first.trainer,
        fold_recipes=[
            merge_recipes([raise_thresholds(recipe, shift) for recipe, shift in zip(recipes, shifts, strict=True)])
            for recipes in zip(*(member.fold_recipes for member in members), strict=False)
        ],
        scores=unite_scores(
            [member.scores.raise_threshold(shift) for member, shift in zip(members, shifts, strict=True)]
        ),
        loss=loss,
    )


def select_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """Return the best candidate.

    Among those within chance of the lowest loss, one branch is preferred to two, which are slower, and then the
    largest ensemble, which generalises better than a small validation set can show.
    """
    min_loss = min(candidate.loss for candidate in candidates)
    tolerance = max(
        MIN_LOSS_GAIN, MIN_GAINED_IMAGES / max(int(candidates[0].scores.is_defective.sum()), MIN_IMAGE_COUNT)
    )
    contenders = [candidate for candidate in candidates if candidate.loss <= min_loss + tolerance]
    return min(
        contenders,
        key=lambda candidate: (len(candidate.downscales) > 1, -len(candidate.fold_recipes[0].networks), candidate.loss),
    )


def _select_good_scores(scores: OutOfFoldScores, false_alarm_rate: float) -> OutOfFoldScores:
    """Return the scores of the good images. If `false_alarm_rate` allows one alarm, a single outlier is lowered.

    No defect pulls the threshold down, so one unusual or mislabelled image would otherwise raise it without limit.
    """
    scores = scores.select_images(np.flatnonzero(~scores.is_defective))
    margins = np.sort(scores.false_margins.clip(min=-MAX_MARGIN))
    if round(false_alarm_rate * len(margins)) < 1:
        return scores
    lower_quartile, upper_quartile = np.percentile(margins, (25, 75))
    fence = upper_quartile + OUTLIER_RANGE_COUNT * (upper_quartile - lower_quartile)
    return scores._replace(false_margins=scores.false_margins.clip(max=max(fence, margins[-2])))


def _raise_threshold(recipe: Recipe, steps: float) -> Recipe:
    if recipe.settings.detector:
        return raise_thresholds(recipe, steps)
    return recipe.replace_settings(sensitivity_offset=-steps)
