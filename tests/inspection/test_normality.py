"""The normality check, fitted on generated images and applied through `Inspector`."""

import math

import cv2
import msgspec
import numpy as np
import pytest

from flawline.acquisition.synthetic import Web, WebSettings
from flawline.common.errors import InputError
from flawline.core.colour import to_grey
from flawline.core.frames import Frame, StreamPosition
from flawline.core.scan_mode import AREA_SCAN, LINE_SCAN
from flawline.daemon.replay import compare
from flawline.datasets.annotated_images import AnnotatedImage
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe, load_recipe_files
from flawline.recipe.classifier import ClassifierSettings
from flawline.recipe.limits import QualityLimits
from flawline.recipe.segmentation import Node, SegmentationSettings
from flawline.recipe.zones import Zone
from flawline.segmentation.runs import find_regions
from flawline.training.frame_margins import measure_frame_margins
from flawline.training.imaging_profile import fit_imaging_profile
from flawline.training.normality import NormalityTrainer
from tests.support.events import filter_events
from tests.support.images import make_texture, write_images
from tests.support.onnx_models import build_mean_classifier

WIDTH = 1024
WEB_LEVEL = 120
LEFT_EDGE, RIGHT_EDGE = 128, 960
BRIGHT_LEVEL = 200
BRIGHT_SEGMENTATION = SegmentationSettings(nodes=(Node("bright", "binarize", parameters={"level": BRIGHT_LEVEL}),))


def make_web_image(seed=100, height=256):
    """Return a textured web between two white areas of machine."""
    image = np.full((height, WIDTH), 255, np.uint8)
    image[:, LEFT_EDGE:RIGHT_EDGE] = 2 * make_texture(height, RIGHT_EDGE - LEFT_EDGE, seed)
    return image


def make_part_image(seed=100, colour=(30, 60, 150)):
    """Return a rectangle of `colour` at a random position on a grey background."""
    rng = np.random.default_rng(seed)
    image = np.full((192, 192, 3), 150.0)
    x, y = rng.integers(20, 60, 2)
    image[y : y + 100, x : x + 110] = colour
    return (image * make_texture(192, 192, seed)[..., None] / 60).clip(0, 255).astype(np.uint8)


def annotate_image(pixels, label="good", mask=None):
    annotations = [] if mask is None else [(label, region) for region in find_regions(mask)]
    return AnnotatedImage(label, to_grey(pixels), annotations, colour_image=pixels if pixels.ndim == 3 else None)


def teach_recipe(images, segmentation=BRIGHT_SEGMENTATION, held_out_fold=None):
    """Return a recipe with a normality check, whose detector reports the pixels above a grey level."""
    profile = fit_imaging_profile(images, "product")
    trainer = NormalityTrainer(images, profile.edges, np.arange(len(images)) % 4)
    return trainer.add_check(profile.build_recipe(segmentation, None, {}), held_out_fold)


def fill_window(window, level=WEB_LEVEL, image=None):
    image = make_web_image() if image is None else image
    image[window] = level
    return image


def inspect_stream(recipe, image, frame_height):
    inspector = Inspector(recipe)
    builder = inspector.create_band_builder(LINE_SCAN, StreamPosition())
    frames = [Frame(image[top : top + frame_height]) for top in range(0, len(image), frame_height)]
    bands = [band for frame in frames for band in builder.add_item(frame)]
    return [inspector.inspect_band(band) for band in (*bands, *builder.flush())]


def assert_box_is_near(defect, expected_box, tolerance_px=8):
    x, y, width, height = defect.region.box
    expected_x, expected_y, expected_width, expected_height = expected_box
    expected_bounds = expected_x, expected_y, expected_x + expected_width, expected_y + expected_height
    assert (x, y, x + width, y + height) == pytest.approx(expected_bounds, abs=tolerance_px)


@pytest.fixture(scope="module")
def web_recipe():
    return teach_recipe([annotate_image(make_web_image(seed)) for seed in range(8)])


@pytest.fixture(scope="module")
def part_recipe():
    return teach_recipe([annotate_image(make_part_image(seed)) for seed in range(12)])


@pytest.mark.parametrize("gain", [0.8, 1, 1.2])
@pytest.mark.parametrize("stretch", [0.8, 1, 1.2])
def test_good_web_is_ok_under_ordinary_drift(web_recipe, gain, stretch):
    image = cv2.convertScaleAbs(cv2.resize(make_web_image(), None, fx=1, fy=stretch), alpha=gain)
    assert Inspector(web_recipe).inspect_image(image).verdict == "ok"


@pytest.mark.parametrize("box", [(400, 60, 128, 128), (203, 11, 70, 75), (300, 180, 500, 76)])
@pytest.mark.parametrize("level", [WEB_LEVEL, 4])
def test_flat_area_is_one_unknown_defect_with_its_outline(web_recipe, box, level):
    x, y, width, height = box
    result = Inspector(web_recipe).inspect_image(fill_window(np.s_[y : y + height, x : x + width], level))
    (defect,) = result.defects
    assert (result.verdict, defect.label, defect.margin, defect.region.strength) == ("reject", "unknown", math.inf, 0)
    assert_box_is_near(defect, box)
    assert defect.features.area == pytest.approx(width * height, rel=0.25)


def test_locally_blurred_web_is_rejected(web_recipe):
    image = make_web_image()
    image[180:] = cv2.GaussianBlur(image, (0, 0), 3)[180:]
    result = Inspector(web_recipe).inspect_image(image)
    assert (result.verdict, result.label) == ("reject", "unknown")


@pytest.mark.parametrize("level", [4, 255], ids=["dark", "missing"])
@pytest.mark.parametrize(("left", "width"), [(LEFT_EDGE, 100), (RIGHT_EDGE - 60, 60)])
def test_strip_beside_edge_is_a_defect(web_recipe, level, left, width):
    result = Inspector(web_recipe).inspect_image(fill_window(np.s_[:, left : left + width], level))
    (defect,) = result.defects
    assert (result.verdict, defect.label) == ("reject", "unknown")
    assert_box_is_near(defect, (left, 0, width, 256))


def test_dark_strip_is_a_defect_where_lateral_movement_would_explain_the_width(web_recipe):
    normality = web_recipe.settings.normality
    normality = msgspec.structs.replace(normality, web=msgspec.structs.replace(normality.web, min_width_px=600))
    inspector = Inspector(web_recipe.replace_settings(normality=normality))
    strip = np.s_[:, LEFT_EDGE : LEFT_EDGE + 100]
    assert inspector.inspect_image(fill_window(strip, 255)).verdict == "ok"
    assert inspector.inspect_image(fill_window(strip, 4)).verdict == "reject"


def test_web_that_moves_sideways_is_ok_until_it_leaves_the_view(web_recipe):
    inspector = Inspector(web_recipe)
    assert inspector.inspect_image(np.roll(make_web_image(), -90, axis=1)).verdict == "ok"
    partly_outside = np.pad(make_web_image()[:, 220:], ((0, 0), (0, 220)), constant_values=255)
    assert inspector.inspect_image(partly_outside).cause == "no_web"


@pytest.mark.parametrize("window", [np.s_[:, 512:], np.s_[:, 1:], np.s_[:128]])
def test_frame_of_another_size_is_uninspected(web_recipe, window):
    result = Inspector(web_recipe).inspect_image(make_web_image()[window])
    assert (result.verdict, result.cause) == ("uninspected", "frame_size")


def test_frame_sizes_between_the_taught_ones_are_accepted_if_those_vary():
    recipe = teach_recipe([annotate_image(make_texture(100 + 9 * seed, 200 - 11 * seed, seed)) for seed in range(8)])
    inspector = Inspector(recipe)
    assert inspector.inspect_image(make_texture(131, 207, 100)).verdict == "ok"
    assert inspector.inspect_image(make_texture(131, 400, 100)).cause == "frame_size"


@pytest.mark.parametrize(("shape", "expected_defect_count"), [((160, 250), 1), ((128, 250), 0), ((256, 400), 0)])
def test_frame_of_another_size_reports_defects_only_if_slightly_rescaled(shape, expected_defect_count):
    recipe = teach_recipe([annotate_image(make_texture(128, 200, seed)) for seed in range(8)])
    image = cv2.circle(make_texture(*shape, 100), (100, 60), 4, 255, cv2.FILLED)
    result = Inspector(recipe).inspect_image(image)
    assert (result.verdict, result.cause, len(result.defects)) == ("uninspected", "frame_size", expected_defect_count)


def test_line_mode_checks_the_width_only(web_recipe):
    assert Inspector(web_recipe).inspect_image(make_web_image(height=40), LINE_SCAN).cause is None
    assert [result.cause for result in inspect_stream(web_recipe, make_web_image(height=40), 8)] == [None]
    assert [result.cause for result in inspect_stream(web_recipe, make_web_image(height=40)[:, 8:], 8)] == [
        "frame_size"
    ]


@pytest.mark.parametrize("frame_height", [1000, 256, 37])
def test_line_mode_joins_abnormal_region_across_bands_for_any_frame_height(web_recipe, frame_height):
    image = fill_window(np.s_[150:400, 400:500], image=make_web_image(height=1000))
    results = inspect_stream(web_recipe, image, frame_height)
    (defect,) = [defect for result in results for defect in result.defects]
    (expected,) = [defect for result in inspect_stream(web_recipe, image, 100) for defect in result.defects]
    assert not any(result.cause for result in results)
    assert defect.label == "unknown"
    assert_box_is_near(defect, (400, 150, 100, 250))
    assert np.array_equal(defect.region.runs, expected.region.runs)


@pytest.mark.parametrize("top", [100, 180, 186, 220])
def test_detected_defect_is_neither_duplicated_nor_enlarged(web_recipe, top):
    image = fill_window(np.s_[top : top + 43, 405:470], 250, make_web_image(height=512))
    (defect,) = [defect for result in inspect_stream(web_recipe, image, 256) for defect in result.defects]
    assert (defect.label, defect.region.box, defect.features.area) == (None, (405, top, 65, 43), 65 * 43)


def test_detected_fragment_becomes_part_of_the_abnormal_region(web_recipe):
    image = fill_window(np.s_[100:106, 450:456], 250, fill_window(np.s_[40:200, 400:560]))
    (defect,) = Inspector(web_recipe).inspect_image(image).defects
    assert defect.label == "unknown"
    assert_box_is_near(defect, (400, 40, 160, 160))


def test_abnormal_region_in_ignored_zone_is_not_reported(web_recipe):
    recipe = web_recipe.replace_settings(zones=(Zone(name="label", x=(403, 533), ignore=True),))
    assert Inspector(recipe).inspect_image(fill_window(np.s_[60:190, 403:533], 4)).verdict == "ok"
    assert Inspector(recipe).inspect_image(fill_window(np.s_[60:190, 403:633], 4)).verdict == "reject"


def test_large_bright_defect_is_no_lamp_fault():
    web = Web(WebSettings(seed=1, width=WIDTH, flaws_per_1000_rows=0))
    recipe = teach_recipe([annotate_image(web.image(256 * index, 256)) for index in range(8)])
    marked_image = fill_window(np.s_[288:312, 300:620], 240, web.image(4000, 512).copy())
    flashed_image = web.image(4000, 512).copy()
    flashed_image[288:320] *= 2

    def list_causes(recipe, image):
        return [result.cause for result in inspect_stream(recipe, image, 256) if result.cause]

    assert list_causes(recipe.replace_settings(normality=None), marked_image) == ["bright"]
    assert list_causes(recipe, marked_image) == []
    assert sum(len(result.defects) for result in inspect_stream(recipe, marked_image, 256)) == 1
    assert list_causes(recipe, flashed_image) == ["bright"]


def test_quality_cause_stands_if_no_large_defect_explains_it(web_recipe):
    limits = msgspec.structs.replace(web_recipe.settings.limits, max_brightness=100)
    inspector = Inspector(web_recipe.replace_settings(limits=limits))
    assert inspector.inspect_image(make_web_image()).cause == "bright"
    result = inspector.inspect_image(fill_window(np.s_[100:104, 400:404], 240))
    assert (result.cause, len(result.defects)) == ("bright", 1)


def test_shadow_over_all_rows_stays_a_lamp_fault(web_recipe):
    assert Inspector(web_recipe).inspect_image(fill_window(np.s_[:, 700:820], 4)).cause == "absent"


def test_smooth_product_with_blurred_rows_is_uninspected_although_each_tile_is_normal():
    def make_speckled_image(seed):
        image = np.full((192, 192), 100, np.uint8)
        rows, columns = np.random.default_rng(seed).integers(0, 192, (2, 200))
        image[rows, columns] = 160
        return image

    recipe = teach_recipe([annotate_image(make_speckled_image(seed)) for seed in range(12)])
    inspector = Inspector(recipe.replace_settings(limits=QualityLimits()))
    image = make_speckled_image(100)
    assert inspector.inspect_image(image).verdict == "ok"
    image[70:134] = cv2.GaussianBlur(image, (0, 0), 6)[70:134]
    assert inspector.inspect_image(image).cause == "blurred"


def test_line_mode_accepts_band_that_shows_only_part_of_a_long_pattern():
    def make_patterned_image(seed):
        image = make_texture(2048, 256, seed)
        image[1024:] = cv2.GaussianBlur(image, (0, 0), 1.5)[1024:]
        return image

    recipe = teach_recipe([annotate_image(make_patterned_image(seed)) for seed in range(4)])
    results = inspect_stream(recipe.replace_settings(limits=QualityLimits()), make_patterned_image(100), 2048)
    assert {result.verdict for result in results} == {"ok"}


def add_lenient_classifier(recipe, harmless_label):
    """Return `recipe` with a classifier that gives every crop `harmless_label`."""
    settings = ClassifierSettings(model="model.onnx", labels=("stain", harmless_label))
    return recipe.replace_classifier(build_mean_classifier(["N", 1, 8, 8]), settings)


@pytest.mark.parametrize("tail_rows", [0, 200], ids=["same band", "earlier band"])
def test_classifier_cannot_suppress_region_that_is_abnormal(web_recipe, tail_rows):
    recipe = add_lenient_classifier(web_recipe, "artefact")
    image = fill_window(np.s_[40:120, 400:480], 250, make_web_image(height=512))
    image[120 : 120 + tail_rows, 440] = 201
    image[400:403, 700:703] = 201
    results = inspect_stream(recipe, image, 256)
    assert [defect.label for result in results for defect in result.defects] == ["unknown"]
    assert [region.region.box for result in results for region in result.suppressed_regions] == [(700, 400, 3, 3)]


def test_whole_frame_classifier_cannot_pass_abnormal_frame(web_recipe):
    inspector = Inspector(add_lenient_classifier(web_recipe, "good").replace_settings(segmentation=None))
    assert inspector.inspect_image(make_web_image()).verdict == "ok"
    result = inspector.inspect_image(fill_window(np.s_[60:190, 400:530]))
    assert (result.verdict, result.label) == ("reject", "unknown")


def test_part_of_another_colour_is_rejected(part_recipe):
    inspector = Inspector(part_recipe)
    assert inspector.inspect_image(make_part_image()).verdict == "ok"
    result = inspector.inspect_image(make_part_image(colour=(110, 45, 30)))
    assert (result.verdict, result.label) == ("reject", "unknown")


def test_empty_frame_is_uninspected_although_each_tile_is_normal(part_recipe):
    recipe = part_recipe.replace_settings(limits=QualityLimits())
    result = Inspector(recipe).inspect_image(make_part_image(colour=(150, 150, 150)))
    assert (result.verdict, result.cause) == ("uninspected", "wrong_product")


def test_another_product_is_uninspected_although_the_detector_fires(part_recipe):
    weave = np.where(np.indices((192, 192)).sum(0) // 3 % 2, 210, 40).astype(np.uint8)
    result = Inspector(part_recipe).inspect_image(cv2.merge([weave] * 3))
    assert (result.cause, list(result.defects)) == ("wrong_product", [])


def test_grey_table_applies_to_colour_recipe(web_recipe):
    inspector = Inspector(web_recipe.replace_settings(input="colour"))
    assert inspector.inspect_image(cv2.merge([make_web_image()] * 3)).verdict == "ok"
    assert inspector.inspect_image(cv2.merge([fill_window(np.s_[60:190, 400:530])] * 3)).verdict == "reject"


def test_tolerance_scales_thresholds_and_survives_retraining(web_recipe):
    tolerant = web_recipe.replace_settings(
        normality=msgspec.structs.replace(web_recipe.settings.normality, tolerance=20)
    )
    image = fill_window(np.s_[60:190, 400:530])
    assert Inspector(web_recipe.copy_user_settings(tolerant)).inspect_image(image).verdict == "ok"


def test_training_ignores_annotated_tiles_and_uses_the_others():
    mask = fill_window(np.s_[60:190, 400:530], 255, np.zeros((256, WIDTH), np.uint8))
    images = [annotate_image(fill_window(mask > 0, image=make_web_image(seed)), "hole", mask) for seed in range(4)]
    inspector = Inspector(teach_recipe(images))
    assert inspector.inspect_image(make_web_image()).verdict == "ok"
    assert inspector.inspect_image(fill_window(mask > 0)).verdict == "reject"


def test_training_adds_no_check_without_normal_tiles():
    assert (
        teach_recipe([annotate_image(make_texture(seed=seed), "rust") for seed in range(4)]).settings.normality is None
    )


def test_fold_check_has_not_seen_its_held_out_images():
    images = [annotate_image(make_web_image(seed)) for seed in range(8)]
    images[0] = annotate_image(fill_window(np.s_[60:190, 400:530]))
    verdicts = [
        Inspector(teach_recipe(images, held_out_fold=fold)).inspect_image(images[0].pixels).verdict
        for fold in (0, None)
    ]
    assert verdicts == ["reject", "ok"]


def test_calibration_counts_abnormal_frames_as_alarms_at_every_threshold(web_recipe):
    images = [make_web_image(), fill_window(np.s_[60:190, 400:530]), fill_window(np.s_[60:190, 400:530], 250)]
    margins = measure_frame_margins(web_recipe, map(Frame, images), AREA_SCAN)
    assert (margins.frame_count, margins.count_alarms(threshold_shift=50)) == (3, 2)


def test_recipe_round_trips_as_version_2(web_recipe, tmp_path):
    web_recipe.save(tmp_path)
    loaded = load_recipe(tmp_path)
    assert (loaded.hash, loaded.settings.version) == (web_recipe.hash, 2)
    assert loaded.settings.normality == web_recipe.settings.normality


@pytest.mark.parametrize("vector", ["0 0 0", "0 0 0 0 nan", "0 0 0 0 x", "0 0 0 0 1e40"])
def test_malformed_prototype_is_refused(web_recipe, vector):
    text = web_recipe.text.replace(b"prototypes = [", f'prototypes = ["{vector}",'.encode(), 1)
    with pytest.raises(InputError, match=r"tiles\.prototypes"):
        load_recipe_files(msgspec.structs.replace(web_recipe.files, text=text), "recipe")


@pytest.mark.slow
def test_daemon_reports_abnormal_region_and_replays_it_exactly(web_recipe, daemon_harness, tmp_path):
    web_recipe.save(tmp_path / "recipe")
    image = fill_window(np.s_[150:400, 400:500], image=make_web_image(height=768))
    source = write_images(tmp_path / "images", **{str(index): image[256 * index :][:256] for index in range(3)})
    daemon_harness.run(source, recipe=str(tmp_path / "recipe"), mode="line", record=str(tmp_path / "run.mcap"))
    (defect,) = filter_events(daemon_harness.read_events(), "defect")
    assert (defect["label"], defect["strength"]) == ("unknown", 0)
    assert defect["features"]["area"] == pytest.approx(25_000, rel=0.15)
    assert compare(tmp_path / "run.mcap") == []


def make_streaked_image(seed):
    """Return a surface with faint streaks, whose roughness is all sensor noise."""
    rng = np.random.default_rng(seed)
    streaks = cv2.GaussianBlur(rng.normal(0, 14, (1, 256)), (0, 0), 3)
    return (WEB_LEVEL + streaks + rng.normal(0, 2, (256, 256))).astype(np.uint8)


@pytest.mark.parametrize("window", [np.s_[:80], np.s_[:, 170:], np.s_[70:190, 70:190], np.s_[:]])
def test_cover_with_the_products_brightness_and_noise_is_not_ok(window):
    inspector = Inspector(teach_recipe([annotate_image(make_streaked_image(seed)) for seed in range(16)]))
    image = make_streaked_image(100)
    assert inspector.inspect_image(image).verdict == "ok"
    image[window] = np.random.default_rng(0).normal(WEB_LEVEL, 2, image[window].shape)
    assert inspector.inspect_image(image).verdict == "uninspected"
