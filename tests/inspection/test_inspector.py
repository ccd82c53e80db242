"""`Inspector` on single images, and on streams in line mode."""

from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from flawline.acquisition.synthetic import Web, WebSettings
from flawline.common.ordered_map import OrderedMap
from flawline.core.frames import Frame, FrameLoss, StreamPosition
from flawline.core.scan_mode import LINE_SCAN
from flawline.inspection.bands import Band
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe
from flawline.inspection.stopwatch import Stopwatch
from flawline.recipe.model import Recipe
from flawline.recipe.settings import RecipeSettings
from flawline.recipe.web import EdgeSettings
from tests.support.images import make_part_image, make_texture
from tests.support.opencv_loops import segment_plain
from tests.support.recipes import BRIGHT_SEGMENTATION

STARTER_INSPECTOR = Inspector(load_recipe("starter"))
WEB_IMAGE = Web(WebSettings(seed=5, width=512, flaws_per_1000_rows=15)).image(0, 1500)


def make_bright_inspector(edges=None, **segmentation_changes):
    segmentation = replace(BRIGHT_SEGMENTATION, **segmentation_changes)
    return Inspector(Recipe(RecipeSettings(version=1, product="p", edges=edges, segmentation=segmentation)))


def inspect_stream(inspector, items, thread_count=2):
    builder = inspector.create_band_builder(LINE_SCAN, StreamPosition())
    bands = [band for item in items for band in builder.add_item(item) if isinstance(band, Band)]
    inspect_bands = partial(inspector.inspect_bands, stopwatch=Stopwatch())
    return list(OrderedMap(inspect_bands, [*bands, *builder.flush()], thread_count, backlog=4))


def split_into_frames(image, heights):
    """Split `image` into frames whose heights cycle through `heights`."""
    end_rows = np.cumsum(np.resize(heights, len(image)))
    return [Frame(block) for block in np.split(image, end_rows[end_rows < len(image)])]


def summarize_defects(results):
    """Return each defect's box, features and crop. `edge_distance` is zeroed because a web has no top or bottom."""
    return [
        (defect.region.box, replace(defect.features, edge_distance=0), defect.crop.tobytes())
        for result in results
        for defect in result.defects
    ]


def get_boxes(results):
    return [defect.region.box for result in results for defect in result.defects]


def make_streak_image(row_count):
    image = make_texture(row_count)
    image[:, 60:63] = 250
    return image


def test_starter_finds_the_same_boxes_as_the_plain_opencv_loop():
    boxes = sorted(get_boxes([STARTER_INSPECTOR.inspect_image(WEB_IMAGE)]))
    assert len(boxes) > 20
    assert boxes == sorted(map(cv2.boundingRect, segment_plain(WEB_IMAGE)))


@pytest.mark.parametrize("band_rows", [32, 96, 256])
def test_line_mode_finds_the_same_defects_as_inspecting_the_whole_image(band_rows):
    inspector = make_bright_inspector(band_rows=band_rows)
    defects = summarize_defects(inspect_stream(inspector, split_into_frames(WEB_IMAGE, [100])))
    assert len(defects) > 10
    assert sorted(defects) == sorted(summarize_defects([inspector.inspect_image(WEB_IMAGE)]))


@pytest.fixture(scope="module")
def web_with_streak_and_noise():
    image = WEB_IMAGE.copy()
    image[100:900, 250:253] = 230  # longer than `max_length`
    image[1000:1100] = np.random.default_rng(0).integers(0, 256, (100, 512))
    inspector = make_bright_inspector(EdgeSettings(), band_rows=64, max_length=256)
    return image, inspector, inspect_stream(inspector, [Frame(image)], thread_count=1)


@pytest.mark.slow
@settings(max_examples=30)
@given(heights=st.lists(st.integers(1, 700), min_size=1, max_size=5))
def test_line_mode_results_are_independent_of_frame_height(web_with_streak_and_noise, heights):
    image, inspector, expected_results = web_with_streak_and_noise
    frames = split_into_frames(image, heights)
    results = inspect_stream(inspector, frames)
    assert summarize_defects(results) == summarize_defects(expected_results)
    assert [(result.rows, result.cause) for result in results] == [
        (result.rows, result.cause) for result in expected_results
    ]
    assert "noise" in {result.cause for result in results}
    frame_indices = np.repeat(range(len(frames)), [len(frame.image) for frame in frames])
    for result in results:
        last_rows = [y + height - 1 for _, y, _, height in get_boxes([result])]
        assert [context.last_frame.frame_index for context in result.contexts] == frame_indices[last_rows].tolist()


def test_line_mode_splits_a_streak_longer_than_max_length():
    results = inspect_stream(make_bright_inspector(max_length=300), split_into_frames(make_streak_image(1200), [50]))
    assert get_boxes(results) == [(60, 0, 3, 480), (60, 480, 3, 512), (60, 992, 3, 208)]


@pytest.mark.parametrize(
    ("lost_frame_count", "expected_boxes"), [(2, [(60, 0, 3, 40), (60, 120, 3, 40)]), (0, [(60, 0, 3, 80)])]
)
def test_line_mode_joins_regions_across_a_loss_only_if_no_frame_was_lost(lost_frame_count, expected_boxes):
    items = [Frame(make_streak_image(40)), FrameLoss(lost_frame_count, "x"), Frame(make_streak_image(40))]
    assert get_boxes(inspect_stream(make_bright_inspector(), items)) == expected_boxes


def test_line_mode_keeps_a_frame_unreported_while_it_has_an_open_region():
    image = np.vstack([make_texture(300), make_streak_image(700), make_texture(280)])
    results = inspect_stream(make_bright_inspector(), split_into_frames(image, [256]))
    assert [result.next_position.first_unreported_frame for result in results] == [0, 1, 1, 1, 4, 5]


RNG = np.random.default_rng(0)
UNUSABLE_IMAGES = {
    "black": (np.zeros((64, 64)), "dark"),
    "lens cap": (RNG.integers(0, 9, (256, 512)), "dark"),
    "white": (np.full((64, 64), 255), "saturated"),
    "noise": (RNG.integers(0, 256, (256, 4096)), "noise"),
    "small noise": (RNG.integers(0, 256, (48, 48)), "noise"),
    "low-contrast noise": (RNG.normal(128, 25, (256, 256)).clip(0, 255), "noise"),
    "half noise": (np.hstack([RNG.integers(0, 256, (256, 2048)), np.full((256, 2048), 20)]), "flood"),
}


@pytest.mark.parametrize("name", UNUSABLE_IMAGES)
def test_inspect_image_returns_uninspected_for_unusable_image(name):
    image, expected_cause = UNUSABLE_IMAGES[name]
    result = STARTER_INSPECTOR.inspect_image(image.astype(np.uint8))
    assert (result.verdict, result.cause, result.defects) == ("uninspected", expected_cause, [])


def test_inspect_image_reports_flood_for_too_many_regions():
    image = make_texture(512, 1024)
    image[::12, ::12] = image[::12, 1::12] = 255
    assert make_bright_inspector(min_area=1).inspect_image(image).cause == "flood"


def test_inspect_image_reports_no_web_for_a_web_narrower_than_min_width():
    image = make_texture(256, 1200)
    image[:, :400] = image[:, 800:] = 20
    assert make_bright_inspector(EdgeSettings()).inspect_image(image).cause == "no_web"


@pytest.mark.parametrize(("spot_count", "expected_verdict"), [(0, "ok"), (3, "reject")])
def test_inspect_image_rejects_a_part_only_if_it_has_defects(spot_count, expected_verdict):
    result = STARTER_INSPECTOR.inspect_image(make_part_image(spot_count))
    assert (result.verdict, len(result.defects)) == (expected_verdict, spot_count)
