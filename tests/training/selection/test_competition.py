"""Cross-validation and the choice of a detector, with trainers whose recipes are fixed."""

from dataclasses import dataclass, field

import cv2
import numpy as np
import pytest

from flawline.datasets.annotated_images import AnnotatedImage
from flawline.recipe.limits import QualityLimits
from flawline.recipe.segmentation import Node, SegmentationSettings
from flawline.segmentation.runs import find_regions
from flawline.training.imaging_profile import ImagingProfile
from flawline.training.networks import weights
from flawline.training.options import TrainingOptions
from flawline.training.selection import planning
from flawline.training.selection.candidates import Candidate, unite_on_good_images
from flawline.training.selection.competition import Competition
from flawline.training.selection.cross_validation import CrossValidation
from flawline.training.selection.planning import PlannedTrainer, TrainingPlan, plan_trainers
from flawline.training.selection.thresholds import OutOfFoldScores
from tests.support.images import make_texture

PROFILE = ImagingProfile(product="part", edges=None, limits=QualityLimits())
PRETRAINED_WEIGHTS = {"conv_stem.weight": None}


def make_images(radius=5, shape=(96, 128), part_count=16):
    """Return two images of each part. Every second part has a bright disc."""
    images = []
    for index in range(2 * part_count):
        image = make_texture(*shape, seed=index)
        mask = np.zeros_like(image)
        if index // 2 % 2:
            cv2.circle(mask, (shape[1] // 2, shape[0] // 2), radius, 255, cv2.FILLED)
        annotations = [("spot", region) for region in find_regions(mask)]
        label = "spot" if annotations else "good"
        images.append(AnnotatedImage(label=label, image=image | mask, annotations=annotations, group=index // 2))
    return images


@dataclass
class FixedTrainer:
    """Its recipe reports bright regions, or dark ones with `is_inverted`. `blur_count` makes it slower."""

    name: str
    is_inverted: bool = False
    blur_count: int = 0
    training_groups: list = field(default_factory=list)

    def fit(self, images, profile, effort):
        self.training_groups.append({image.group for image in images})
        nodes = [Node("0", "invert" if self.is_inverted else "box")]
        nodes += [
            Node(str(index + 1), "box", (str(index),), {"across": 1, "along": 1}) for index in range(self.blur_count)
        ]
        levels = {"low": 230, "high": 250} if self.is_inverted else {"low": 90, "high": 110}
        nodes.append(Node("mask", "hysteresis", (nodes[-1].name,), levels))
        return profile.build_recipe(SegmentationSettings(nodes=tuple(nodes)), None, {})


def run_competition(*trainers, images=None, **options):
    validation = CrossValidation(images or make_images(), PROFILE, TrainingOptions(60, **options))
    return Competition(validation, TrainingPlan([PlannedTrainer(trainer, 1) for trainer in trainers]), 0).run()


def test_cross_validation_holds_each_part_out_exactly_once():
    trainer = FixedTrainer("bright")
    run_competition(trainer)
    held_out_groups = [group for groups in trainer.training_groups for group in set(range(16)) - groups]
    assert len(trainer.training_groups) == 4
    assert sorted(held_out_groups) == list(range(16))


def test_competition_selects_later_trainer_that_finds_the_defects():
    winner = run_competition(FixedTrainer("dark", is_inverted=True), FixedTrainer("bright"))
    assert (winner.name, winner.recall, winner.false_alarm_rate) == ("bright", 1, 0)


def test_competition_skips_remaining_trainers_when_leader_is_perfect():
    rival = FixedTrainer("rival")
    assert run_competition(FixedTrainer("bright"), rival).name == "bright"
    assert rival.training_groups == []


def test_competition_drops_hopeless_trainer_after_two_folds():
    images = make_images()
    images[2].image[:] = images[0].image  # one defect is invisible, so the leader is not perfect
    rival = FixedTrainer("dark", is_inverted=True)
    assert run_competition(FixedTrainer("bright"), rival, images=images).name == "bright"
    assert len(rival.training_groups) == 2


def test_competition_excludes_better_trainer_that_misses_min_speed():
    trainers = FixedTrainer("slow", blur_count=12), FixedTrainer("fast", is_inverted=True)
    assert run_competition(*trainers).name == "slow"
    assert run_competition(*trainers, min_speed=900).name == "fast"


@pytest.mark.parametrize(
    ("radius", "options", "expected_names"),
    [
        (3, {"budget_s": 40}, ["small network at full"]),
        (3, {"budget_s": 180}, ["small network at full", "pretrained network at full"]),
        (3, {"budget_s": 600}, ["small network at full", "pretrained network at full", "evolved graph"]),
        (30, {"budget_s": 180}, ["small network at full", "pretrained network at full", "pretrained network at 1/2"]),
        (3, {"budget_s": 40, "min_speed": 500}, ["small network at full", "evolved graph"]),
        (3, {"budget_s": 180, "fine_tune": False}, ["evolved graph"]),
    ],
)
def test_plan_depends_on_budget_defect_size_and_flags(radius, options, expected_names):
    plan = plan_trainers(make_images(radius), PRETRAINED_WEIGHTS, (), TrainingOptions(**options, threads=2))
    assert [trainer.name.removesuffix(" resolution") for trainer, _ in plan.trainers] == expected_names


def test_plan_uses_evolved_graph_without_torch(monkeypatch):
    monkeypatch.setattr(planning, "find_spec", lambda name: None)
    plan = plan_trainers(make_images(), PRETRAINED_WEIGHTS, (), TrainingOptions(180))
    assert [trainer.name for trainer, _ in plan.trainers] == ["evolved graph"]


@pytest.mark.parametrize(("radius", "expected_downscale", "has_screen"), [(2, 1, True), (12, 2, False)])
def test_plan_downscales_thick_defects_and_screens_large_frames(radius, expected_downscale, has_screen):
    plan = plan_trainers(make_images(radius, (512, 1024)), {}, (), TrainingOptions(180))
    assert plan.trainers[0].trainer.downscale == expected_downscale
    assert bool(plan.screen_weight) == has_screen


@pytest.mark.parametrize("defective_count", [0, 1, 4])
def test_plan_with_few_defects_equals_plan_with_none(defective_count):
    images = sorted(make_images(radius=30, shape=(512, 512)), key=lambda image: image.label)[: 16 + defective_count]
    plan = plan_trainers(images, PRETRAINED_WEIGHTS, (), TrainingOptions(180))
    ((trainer, _),) = plan.trainers
    assert (trainer.name, trainer.has_few_defects) == ("small network at full resolution", True)
    assert (plan.distance_trainer.features.downscale, plan.screen_weight) == (2, 0)


@pytest.mark.parametrize(
    ("good_count", "defective_count", "has_distance_model"), [(40, 10, True), (39, 10, False), (60, 13, False)]
)
def test_plan_counts_up_to_twelve_defects_as_few_if_good_images_outnumber_them(
    good_count, defective_count, has_distance_model
):
    images = sorted(make_images(part_count=60), key=lambda image: image.label)
    plan = plan_trainers(images[:good_count] + images[-defective_count:], PRETRAINED_WEIGHTS, (), TrainingOptions(180))
    assert bool(plan.distance_trainer) == has_distance_model


def test_plan_omits_distance_model_with_warning_when_hub_is_unreachable(monkeypatch, caplog):
    def refuse_download(*arguments, **keywords):
        raise ConnectionError

    monkeypatch.setattr(weights, "try_to_load_from_cache", lambda *arguments, **keywords: None)
    monkeypatch.setattr(weights, "hf_hub_download", refuse_download)
    good_images = [image for image in make_images() if not image.annotations]
    plan = plan_trainers(good_images, weights.load_optional_weights(None), (), TrainingOptions(180))
    assert (len(plan.trainers), plan.distance_trainer) == (1, None)
    assert "the model hub is unreachable" in caplog.text
    assert "no feature-distance model" in caplog.text


@pytest.mark.parametrize(
    ("shape", "options", "transformer_weights", "expected_method"),
    [
        ((512, 512), {"budget_s": 180}, {"kernel": None}, "global_distance"),
        ((512, 512), {"budget_s": 180}, {}, "feature_distance"),
        ((128, 1024), {"budget_s": 180}, {"kernel": None}, "feature_distance"),
        ((512, 512), {"budget_s": 2}, {"kernel": None}, "feature_distance"),
        ((512, 512), {"budget_s": 180, "min_speed": 40}, {"kernel": None}, "feature_distance"),
    ],
    ids=["part", "no weights", "web", "short budget", "min speed"],
)
def test_plan_uses_global_features_only_where_they_suit(shape, options, transformer_weights, expected_method):
    images = [AnnotatedImage("good", np.zeros(shape, np.uint8), [], group=index) for index in range(8)]
    plan = plan_trainers(images, PRETRAINED_WEIGHTS, (), TrainingOptions(**options), lambda: transformer_weights)
    assert plan.distance_trainer.features.method == expected_method


def test_load_transformer_weights_warns_when_hub_is_unreachable(monkeypatch, caplog):
    def refuse_download(*arguments, **keywords):
        raise ConnectionError

    monkeypatch.setattr(weights, "try_to_load_from_cache", lambda *arguments, **keywords: None)
    monkeypatch.setattr(weights, "hf_hub_download", refuse_download)
    assert weights.load_transformer_weights(None) == {}
    assert "the model hub is unreachable" in caplog.text


@pytest.mark.parametrize(("content", "expected_cause"), [(None, "cannot read"), (b"other", "wrong SHA-256")])
def test_load_transformer_weights_warns_of_missing_or_other_local_file(tmp_path, caplog, content, expected_cause):
    if content:
        (tmp_path / weights.TRANSFORMER_FILENAME).write_bytes(content)
    assert weights.load_transformer_weights(str(tmp_path)) == {}
    assert expected_cause in caplog.text


def make_candidate(good_margins, hit_margins=()):
    is_defective = np.arange(len(good_margins) + len(hit_margins)) >= len(good_margins)
    scores = OutOfFoldScores(
        is_defective=is_defective,
        hit_margins=np.r_[np.full(len(good_margins), -np.inf), hit_margins],
        false_margins=np.r_[good_margins, np.full(len(hit_margins), -np.inf)],
    )
    return Candidate("fixed", FixedTrainer("fixed"), fold_recipes=[], scores=scores, loss=0)


@pytest.mark.parametrize(("good_count", "expected_alarm_count"), [(10, 0), (40, 1)])
def test_unite_on_good_images_ignores_outlier_only_if_rate_allows_one_alarm(good_count, expected_alarm_count):
    margins = np.linspace(-2, 0, good_count)
    united = unite_on_good_images([make_candidate(np.r_[margins[:-1], 20]), make_candidate(margins)], 0.02)
    assert np.count_nonzero(united.scores.false_margins > 0) == expected_alarm_count


def test_unite_on_good_images_sets_same_thresholds_with_annotated_defects():
    margins = np.linspace(-2, 0, 40)
    without_defects = unite_on_good_images([make_candidate(margins), make_candidate(margins)], 0.02)
    with_defects = unite_on_good_images([make_candidate(margins, [0.3] * 3), make_candidate(margins, [-9] * 3)], 0.02)
    assert with_defects.scores.false_margins[:40].tolist() == without_defects.scores.false_margins.tolist()
