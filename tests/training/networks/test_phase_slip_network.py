"""The branch for phase slips, from the plan to the verdict."""

import numpy as np
import pytest

from flawline.datasets.annotated_images import AnnotatedImage
from flawline.inspection.inspector import Inspector
from flawline.recipe.limits import QualityLimits
from flawline.training.imaging_profile import ImagingProfile
from flawline.training.options import TrainingEffort, TrainingOptions
from flawline.training.selection.competition import Competition
from flawline.training.selection.cross_validation import CrossValidation
from flawline.training.selection.planning import plan_trainers
from tests.support.images import make_texture

PROFILE = ImagingProfile(product="weave", edges=None, limits=QualityLimits(allow_noise=True))
SHAPE = (128, 160)
PERIOD_PX = 6


def make_weave(seed, seam_row=SHAPE[0]):
    """Return a weave that is shifted by half a period from `seam_row` on."""
    rows, columns = np.indices(SHAPE)
    rows[seam_row:] += PERIOD_PX // 2
    weave = np.cos(2 * np.pi * rows / PERIOD_PX) * np.cos(2 * np.pi * columns / PERIOD_PX)
    return (120 + 40 * weave + np.random.default_rng(seed).normal(0, 2, SHAPE)).astype(np.uint8)


def make_good_images(make_image=make_weave):
    return [AnnotatedImage("good", make_image(index), [], group=index) for index in range(4)]


def test_plan_has_slip_trainer_only_for_a_periodic_texture_and_a_speed_that_allows_it():
    textures = make_good_images(lambda seed: make_texture(*SHAPE, seed))
    assert plan_trainers(make_good_images(), {}, (), TrainingOptions(180)).slip_trainer
    assert not plan_trainers(textures, {}, (), TrainingOptions(180)).slip_trainer
    assert not plan_trainers(make_good_images(), {}, (), TrainingOptions(180, min_speed=60)).slip_trainer


@pytest.mark.slow
def test_slip_network_scores_a_seam_far_above_the_good_weave():
    images = make_good_images()
    trainer = plan_trainers(images, {}, (), TrainingOptions(180)).slip_trainer
    inspector = Inspector(trainer.fit(images, PROFILE, TrainingEffort(duration_s=60, generations=12)))
    row_peaks = inspector.compute_score_map(make_weave(50, seam_row=70)).max(1)
    assert row_peaks.argmax() == pytest.approx(70, abs=8)
    assert row_peaks.max() > inspector.compute_score_map(make_weave(50)).max() + 2


@pytest.mark.slow
def test_competition_delivers_slip_networks_as_a_branch_of_their_own():
    images = make_good_images()
    options = TrainingOptions(60, generations=1)
    plan = plan_trainers(images, {}, (), options)

    winner = Competition(CrossValidation(images, PROFILE, options), plan, reserve_s=0).run()
    recipe = winner.trainer.finalize(winner.fold_recipes, images, PROFILE, options.make_effort(1), options.workers)

    network_counts = [(branch.method, len(branch.networks)) for branch in recipe.settings.detector.branches]
    assert network_counts == [("segmentation", 8), ("phase_slip", 4)]
