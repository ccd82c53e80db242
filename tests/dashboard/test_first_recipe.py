"""From an empty directory to a running, validated recipe, in Chromium, by the steps of `docs/start.md`."""

import json
import re
import shlex
import tomllib
from base64 import b64decode
from contextlib import ExitStack, closing
from itertools import chain, count, repeat

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from flawline.acquisition.sources import SourceSettings, open_camera
from flawline.client import Control
from flawline.core.frames import Frame
from flawline.dashboard.training_jobs import TrainingJobRunner
from flawline.protocol.events import ARTEFACT
from tests.docs.code_blocks import ROOT, find_code_blocks
from tests.support.annotation import capture_frame, drag_pointer, open_listed_image, save_image, wait_for_editor
from tests.support.events import filter_events
from tests.support.forkserver import run_forked
from tests.support.images import make_texture
from tests.support.pages import click_button, wait_for_scripts
from tests.support.processes import wait_until
from tests.support.servers import start_server
from tests.support.timeouts import RELAXED_COMMAND

pytestmark = [pytest.mark.browser, pytest.mark.slow]

START_PAGE = ROOT / "docs/start.md"
START_CONFIG = find_code_blocks(START_PAGE, "toml")[0][1]
FREE_PORT_SETTINGS = 'publish = "tcp://127.0.0.1:*"\ndashboard.listen = "127.0.0.1:*"\n'
CAPTURED_FRAME_COUNT = 36
BOX_PADDING_PX = 4
JOB_TIMEOUT_MS = 200_000
SPOT_RADIUS_PX = 5
NICE_SCRIPT = """#!/bin/sh
shift 2
case $4 in teach) exec "$@" --generations=8 ;; esac
exec "$@"
"""
"""A `nice` that replaces the time budget of `teach` with a small, fixed amount of work.

It keeps the priority, so that parallel tests cannot starve the job.
"""


def make_surface(seed, spot_centres):
    image = make_texture(64, 128, seed) + 40
    for centre in spot_centres:
        cv2.circle(image, centre, SPOT_RADIUS_PX, 220, -1)
    return image


def name_product(page, name):
    page.get_by_role("link", name="Annotate").click()
    page.get_by_label("Product").fill(name)
    click_button(page, "Continue")


def outline_spot(page, x, y):
    drag_pointer(page, (x - SPOT_RADIUS_PX, y - SPOT_RADIUS_PX), (x + SPOT_RADIUS_PX, y + SPOT_RADIUS_PX))
    page.keyboard.type("spot")


def open_linked_page(page, name):
    with page.expect_event("load"):
        page.get_by_role("link", name=name).click()
    wait_for_scripts(page)


def run_training_job(page, button_name):
    with page.expect_event("load"):
        click_button(page, button_name)
    expect(page.locator("#job:is([data-step=done], [data-step=failed])")).to_be_visible(timeout=JOB_TIMEOUT_MS)
    assert page.locator("#job .message").all_inner_texts() == []


def teach_first_recipe(page):
    open_linked_page(page, "Teach")
    run_training_job(page, "Teach")
    expect(page.locator("#validation")).to_contain_text(re.compile(r"Recall\s*\d+%"))
    page.locator("#job iframe").scroll_into_view_if_needed()
    expect(page.frame_locator("#job iframe").get_by_role("heading", name="Margins")).to_be_visible()


def switch_recipe(page):
    expect(page.locator("#job .recipe-check")).to_contain_text(re.compile(r"Failures\d of 2"))
    click_button(page, "Switch to the new recipe")
    expect(page.locator("#job")).to_contain_text("It is running")


@pytest.mark.usefixtures("weights")
def test_parts_go_from_no_images_to_running_validated_recipe(page, station, tmp_path, monkeypatch):
    def run_shortened_command(_runner, arguments):
        result = run_forked([*arguments, "--generations=1", "--no-fine-tune"], tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def show_part(*spot_centres):
        station.inspect_items([Frame(make_surface(next(seeds), spot_centres))])

    seeds = count()
    monkeypatch.setattr(TrainingJobRunner, "_run_command", run_shortened_command)
    station.recipe_directory = "starter"
    with station.run_daemon():
        show_part()
        station.open_page(page, "")
        name_product(page, "cap")
        page.get_by_label("Number of good frames").fill("6")
        click_button(page, "Capture good frames")
        for saved_count in range(1, 7):
            expect(page.locator("#image-list button")).to_have_count(saved_count)
            if saved_count == 6:
                expect(page.locator("#toast")).to_contain_text("Saved 6 frames as good")
            show_part()
        capture_frame(page)
        save_image(page, "must-pass")
        for index, usage in enumerate(["teach"] * 4 + ["must-reject"]):
            show_part(centre := (20 + 20 * index, 45 - 6 * index))
            capture_frame(page)
            outline_spot(page, *centre)
            save_image(page, usage)
        teach_first_recipe(page)
        expect(page.locator("#job .recipe-check")).to_contain_text("Failures0 of 2")
        switch_recipe(page)
        expect(page.locator("#switch-back")).to_contain_text("(starter)")
        expect(page.locator("#job")).not_to_contain_text("hub is unreachable")
        expect(page.locator("#banner h1")).to_have_text("Inspecting")
        show_part()
        show_part((70, 20))
        assert station.control.status().cameras["camera"].product == "cap"
    assert [event["verdict"] for event in station.read_events("part")[-2:]] == ["ok", "reject"]
    assert station.read_events("defect")[-1]["label"] == "spot"


@pytest.fixture
def start_page_url(daemon_harness, tmp_path, monkeypatch):
    """Yield the URL of the dashboard that the page's config and commands start, on free ports and without the hub."""
    (tmp_path / "line.toml").write_text(START_CONFIG + FREE_PORT_SETTINGS)
    (tmp_path / "nice").write_text(NICE_SCRIPT)
    (tmp_path / "nice").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    monkeypatch.chdir(tmp_path)
    daemon_harness.data_dir = tmp_path / "flawline-data"
    (_, commands), *_ = find_code_blocks(START_PAGE, "sh")
    daemon_arguments, dashboard_arguments = (shlex.split(line, comments=True)[1:-1] for line in commands.splitlines())
    with ExitStack() as stack:
        daemon_harness.start_process(*RELAXED_COMMAND, *daemon_arguments)
        yield start_server(stack, *dashboard_arguments, program=RELAXED_COMMAND)[1]


@pytest.fixture
def web():
    """Return the ground truth of the page's source."""
    with closing(open_camera(SourceSettings(source=tomllib.loads(START_CONFIG)["source"]))) as camera:
        return camera.web


def find_defect_boxes(web, png_content, source):
    """Return (class, first corner, second corner) for each defect in a captured image, whose `source` is "frame N"."""
    image = cv2.imdecode(np.frombuffer(png_content, np.uint8), cv2.IMREAD_GRAYSCALE)
    frame_top = int(source.removeprefix("frame ")) * web.settings.rows
    (offset,) = np.flatnonzero((web.image(frame_top, web.settings.rows) == image[0]).all(axis=1))
    top = frame_top + int(offset)
    return [
        (
            class_name,
            (x - BOX_PADDING_PX, max(y - top - BOX_PADDING_PX, 1)),
            (x + width + BOX_PADDING_PX, min(y - top + height + BOX_PADDING_PX, len(image) - 1)),
        )
        for class_name, (x, y, width, height), _, _ in web.flaws(top, len(image))
        if class_name != ARTEFACT
    ]


def outline_defects(page, boxes):
    for class_name, *corners in boxes:
        drag_pointer(page, *corners)
        page.keyboard.type(class_name)


def has_only_clear_boxes(boxes):
    """Return whether the image's border leaves enough of each defect for a user to draw a box around it."""
    return all(bottom - top > 2 * BOX_PADDING_PX for _, (_, top), (_, bottom) in boxes)


def collect_images(page, web, directory):
    """Capture good frames, outline the defects among them, and pin one image of each type."""
    page.get_by_label("Number of good frames").fill(str(CAPTURED_FRAME_COUNT))
    click_button(page, "Capture good frames")
    expect(page.locator("#toast")).to_contain_text("Look through them", timeout=JOB_TIMEOUT_MS)
    boxes_by_name = {
        path.stem: find_defect_boxes(
            web, path.read_bytes(), json.loads(path.with_suffix(".json").read_text())["source"]
        )
        for path in sorted(directory.glob("*.png"))
    }
    usages = chain(["must-reject"], repeat("teach"))
    for name, boxes in boxes_by_name.items():
        if boxes:
            open_listed_image(page, name)
            if has_only_clear_boxes(boxes):
                outline_defects(page, boxes)
            save_image(page, next(usages) if has_only_clear_boxes(boxes) else "unused")
    open_listed_image(page, max(name for name, boxes in boxes_by_name.items() if not boxes))
    save_image(page, "must-pass")


def preview_sensitivity(page):
    recipe_check = page.locator("#job .recipe-check")
    for sensitivity in ("1", "0"):
        recipe_check.get_by_label("Sensitivity").fill(sensitivity)
        expect(recipe_check).to_have_attribute("aria-busy", "false")
        expect(recipe_check).to_contain_text(re.compile(r"Misses\d+ of \d+.*False alarms\d+ of \d+"))


def correct_defects(page):
    open_linked_page(page, "Review")
    expect(page.locator("[data-seq]").nth(1)).to_be_visible()
    for key in ("n", *"loop", "Enter", "0"):
        page.keyboard.press(key)
    expect(page.locator(".thumbnails .corrected")).to_have_text(["loop", "artefact"])
    page.keyboard.press("u")  # the defect is real, and a wrong label could fail the validation
    expect(page.locator(".thumbnails .corrected")).to_have_text(["loop"])


def outline_missed_defect(page, web):
    """Capture frames until one shows a defect, outline it as if the recipe had missed it, and return its boxes."""

    def capture_defects():
        with page.expect_response("**/api/images/open?*") as response:
            click_button(page, "Capture this frame")
        wait_for_editor(page)
        opened = response.value.json()
        boxes = find_defect_boxes(web, b64decode(opened["image"]), opened["source"])
        if boxes and has_only_clear_boxes(boxes):
            return boxes
        click_button(page, "Close")
        return None

    open_linked_page(page, "Annotate")
    boxes = wait_until(capture_defects, timeout_s=120)
    if page.locator("#proposals").is_visible():
        click_button(page, "Dismiss all")
    outline_defects(page, boxes)
    save_image(page)
    return boxes


def name_cluster(page):
    open_linked_page(page, "Kinds")
    page.locator(".cluster input").first.fill("loose fibre")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("is now loose fibre")


def test_start_page_teaches_web_and_teaches_it_again_without_model_hub(page, start_page_url, web, daemon_harness):
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(start_page_url)
    expect(page.locator("#banner h1")).to_contain_text(re.compile("Trying out|Inspecting"))
    name_product(page, "fabric")
    collect_images(page, web, daemon_harness.data_dir / "marked")

    teach_first_recipe(page)
    expect(page.locator("#job")).to_contain_text("The model hub is unreachable")
    preview_sensitivity(page)
    switch_recipe(page)

    correct_defects(page)
    missed_boxes = outline_missed_defect(page, web)
    wait_until(Control(daemon_harness.data_dir).clusters, timeout_s=180)
    name_cluster(page)
    open_linked_page(page, "Teach")
    page.locator("[name=duration]").fill("3")
    run_training_job(page, "Teach again")
    expect(page.locator("#comparison")).to_contain_text(re.compile(r"Defects with the running recipe\s*[1-9]"))
    switch_recipe(page)

    events = daemon_harness.read_events()
    assert [event["label"] for event in filter_events(events, "correction")] == ["loop", "artefact", None]
    assert [event["label"] for event in filter_events(events, "miss")] == [box[0] for box in missed_boxes]
    assert [event["product"] for event in filter_events(events, "recipe")] == ["fabric", "fabric"]
