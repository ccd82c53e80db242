"""Running a training plan: detectors compete on the same folds, and the winner may get a screen."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flawline.common.errors import InputError
from flawline.core.regions import Region
from flawline.inspection.detector_factory import create_detector
from flawline.recipe.model import Recipe
from flawline.training.cgp.screening import fit_screen
from flawline.training.detector_trainer import DetectorTrainer
from flawline.training.networks.ensembles import merge_recipes
from flawline.training.networks.feature_distance import SupplementedTrainer
from flawline.training.networks.network_trainer import NetworkTrainer
from flawline.training.options import convert_speed_to_cost_budget
from flawline.training.selection.candidates import (
    Candidate,
    calibrate_candidate,
    select_candidate,
    unite_candidates,
    unite_on_good_images,
)
from flawline.training.selection.cross_validation import CrossValidation
from flawline.training.selection.planning import SLIP_BUDGET_FRACTION, TrainingPlan
from flawline.training.selection.thresholds import OutOfFoldScores, fit_operating_point, unite_scores

TRIAL_FOLD_COUNT = 2
HOPELESS_LOSS_EXCESS = 0.25
"""A detector whose first folds are this much worse than the leader's is dropped, unless it complements the leader."""
SUFFICIENT_LOSS = 0.03
"""A leader this good leaves nothing for a detector of another type or resolution to gain."""
MIN_FIT_S = 1.0
SCORING_S_PER_MEGAPIXEL = 0.05
MAX_SCORING_FRACTION = 0.3
"""On a very large dataset, scoring overruns the budget rather than take more than this from training."""
FIT_OVERHEAD_S = 0.7
"""The time of one fit that is spent on preparing images and exporting the model."""

log = logging.getLogger(__name__)


class Competition:
    """Cross-validates the trainers of a plan until `reserve_s` seconds of the budget are left."""

    def __init__(self, validation: CrossValidation, plan: TrainingPlan, reserve_s: float) -> None:
        self.candidates: list[Candidate] = []
        """Every detector and combination that was scored on all folds."""
        self._validation = validation
        self._options = validation.options
        self._plan = plan
        self._reserve_s = reserve_s
        self._uncalibrated_recipes: dict[str, Sequence[Recipe]] = {}

    def run(self) -> Candidate:
        """Return the best candidate that meets the speed requirement."""
        supplements = self._fit_supplements()  # first, so that the networks get the time that remains
        remaining_weight = self._plan.screen_weight + sum(weight for _, weight in self._plan.trainers)
        for trainer, weight in self._plan.trainers:
            if self._is_worth_training(trainer):
                self._add_trainer(trainer, self._get_available_s() * weight / remaining_weight)
            remaining_weight -= weight
        if supplements:
            self.candidates = [self._supplement_candidate(rival, supplements) for rival in self.candidates]
        if self._plan.screen_weight and not self._options.interrupt.is_set():
            self._add_screen()
        fast_candidates = self._filter_by_speed(self.candidates)
        if not fast_candidates:
            raise InputError(
                f"--min-speed {self._options.min_speed:g}: no network is that fast here; lower it, or drop --fine-tune"
            )
        return select_candidate(fast_candidates)

    def _get_available_s(self) -> float:
        return self._options.get_remaining_s() - self._reserve_s

    def _filter_by_speed(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        if not self._options.min_speed:
            return list(candidates)
        max_cost = convert_speed_to_cost_budget(self._options.min_speed)
        return [candidate for candidate in candidates if candidate.cost_ms_per_mpx <= max_cost]

    def _is_worth_training(self, trainer: DetectorTrainer) -> bool:
        if not (fast_candidates := self._filter_by_speed(self.candidates)):
            return True
        if self._options.interrupt.is_set():
            return False
        leader = select_candidate(fast_candidates)
        joins_leader = isinstance(trainer, NetworkTrainer) and {trainer.downscale} == leader.downscales
        return joins_leader or leader.loss > SUFFICIENT_LOSS

    def _add_trainer(self, trainer: DetectorTrainer, duration_s: float) -> None:
        validation = self._validation
        self._options.report_progress(self._options.get_elapsed_fraction(), f"Training the {trainer.name}")
        fit_s = self._compute_fit_s(trainer, duration_s)
        is_on_trial = bool(self.candidates) and self._options.workers.worker_count < validation.fold_count
        first_folds = range(min(TRIAL_FOLD_COUNT, validation.fold_count) if is_on_trial else validation.fold_count)
        recipes = validation.fit_folds(trainer, first_folds, fit_s)
        if is_on_trial and not self._options.generations and self._is_hopeless(trainer, recipes):
            log.info("The %s was dropped after %d folds.", trainer.name, len(recipes))
            return
        recipes += validation.fit_folds(trainer, range(len(recipes), validation.fold_count), fit_s)
        self._add_candidates(trainer, recipes)

    def _compute_fit_s(self, trainer: DetectorTrainer, duration_s: float) -> float:
        """Return the training time of one fold, such that all folds are fitted and scored in `duration_s`."""
        validation = self._validation
        is_network = isinstance(trainer, NetworkTrainer)
        # Any other trainer is fitted once more, on all images, if it wins.
        wave_count = math.ceil(validation.fold_count / self._options.workers.worker_count) + (not is_network)
        megapixels = sum(image.image.size for image in validation.images) / 1e6
        scoring_s = min(SCORING_S_PER_MEGAPIXEL * megapixels / self._options.threads, MAX_SCORING_FRACTION * duration_s)
        return max((duration_s - scoring_s) / wave_count - FIT_OVERHEAD_S, MIN_FIT_S)

    def _is_hopeless(self, trainer: DetectorTrainer, recipes: Sequence[Recipe]) -> bool:
        if not (fast_candidates := self._filter_by_speed(self.candidates)):
            return False
        rate = self._options.false_alarm_rate
        leader = select_candidate(fast_candidates)
        trial = calibrate_candidate(trainer.name, trainer, recipes, self._validation)
        leader_scores = leader.scores.select_images(np.array(self._validation.get_held_out_indices(len(recipes))))
        leader_loss = fit_operating_point([leader_scores.raise_threshold(-leader.threshold_steps)], rate).loss
        is_complementary = trial.downscales and _count_hits(unite_scores([leader_scores, trial.scores])) > _count_hits(
            leader_scores
        )
        return trial.loss > leader_loss + HOPELESS_LOSS_EXCESS and not is_complementary

    def _add_candidates(self, trainer: DetectorTrainer, recipes: Sequence[Recipe]) -> None:
        """Add the detector of `recipes`, and its ensemble or union with earlier networks."""
        candidate = calibrate_candidate(trainer.name, trainer, recipes, self._validation)
        single_branch_rivals = [rival for rival in self.candidates if len(rival.downscales) == 1]
        self.candidates.append(candidate)
        self._uncalibrated_recipes[candidate.name] = recipes
        if not candidate.downscales or not single_branch_rivals:
            return
        first = single_branch_rivals[0]
        if first.downscales == candidate.downscales:
            pairs = zip(self._uncalibrated_recipes[first.name], recipes, strict=True)
            name = f"ensemble of the {first.name} and the {candidate.name}"
            merged_recipes = [merge_recipes(pair) for pair in pairs]
            self.candidates.append(calibrate_candidate(name, trainer, merged_recipes, self._validation))
        else:
            rate = self._options.false_alarm_rate
            self.candidates += [unite_candidates(rival, candidate, rate) for rival in single_branch_rivals]

    def _fit_supplements(self) -> list[Candidate]:
        """Return the models that become further branches of every candidate."""
        supplements = []
        if distance_trainer := self._plan.distance_trainer:
            supplements.append(self._cross_validate(distance_trainer, MIN_FIT_S))
        if slip_trainer := self._plan.slip_trainer:
            fit_s = self._compute_fit_s(slip_trainer, SLIP_BUDGET_FRACTION * self._get_available_s())
            supplements.append(self._cross_validate(slip_trainer, fit_s))
        return supplements

    def _cross_validate(self, trainer: DetectorTrainer, fit_s: float) -> Candidate:
        self._options.report_progress(self._options.get_elapsed_fraction(), f"Fitting the {trainer.name}")
        recipes = self._validation.fit_folds(trainer, range(self._validation.fold_count), fit_s)
        return calibrate_candidate(trainer.name, trainer, recipes, self._validation)

    def _supplement_candidate(self, candidate: Candidate, supplements: Sequence[Candidate]) -> Candidate:
        """Return `candidate` with the branches of `supplements`, at thresholds that the good images alone set."""
        united = unite_on_good_images([candidate, *supplements], self._options.false_alarm_rate)
        if distance_trainer := self._plan.distance_trainer:
            return replace(united, trainer=SupplementedTrainer(candidate.trainer, distance_trainer))
        return united

    def _add_screen(self) -> None:
        """Replace the best network candidate by a screened one, if the screen loses none of its defects."""
        leader = select_candidate([candidate for candidate in self.candidates if candidate.downscales])
        validation = self._validation
        self._options.report_progress(self._options.get_elapsed_fraction(), "Evolving the screen")
        # A screen that drops a false alarm in a good image does no harm.
        regions = [
            image_regions if annotated.annotations else []
            for annotated, image_regions in zip(
                validation.images, find_held_out_regions(leader, validation), strict=True
            )
        ]
        effort = self._options.make_effort(max(self._get_available_s(), MIN_FIT_S))
        detector = create_detector(leader.fold_recipes[0])
        assert detector
        screen = fit_screen(validation.images, regions, detector, validation.profile, effort, self._options.workers)
        if not screen:
            return
        # A speed requirement may exclude the leader even with the screen, but admit a cheaper network.
        rivals = [candidate for candidate in self.candidates if candidate.downscales] if self._options.min_speed else []
        for candidate in rivals or [leader]:
            unscreened_hit_count = _count_hits(validation.score_held_out(candidate.fold_recipes))
            screened = candidate.replace_settings(segmentation=screen.segmentation, history=screen.history)
            if _count_hits(validation.score_held_out(screened.fold_recipes)) >= unscreened_hit_count:
                name = f"{candidate.name}, screened by an evolved graph"
                self.candidates[self.candidates.index(candidate)] = replace(screened, name=name)
            else:
                log.info("With the screen, the %s loses a defect, so it sees every pixel.", candidate.name)


def find_held_out_regions(candidate: Candidate, validation: CrossValidation) -> list[list[Region]]:
    """Return the regions that `candidate` reports in each image, out of fold."""
    return validation.inspect_held_out(
        candidate.fold_recipes, lambda _, result: [defect.region for defect in result.defects]
    )


def _count_hits(scores: OutOfFoldScores) -> int:
    return int((scores.hit_margins > 0).sum())
