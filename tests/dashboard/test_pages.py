"""Single behaviours of the pages in Chromium, beside a daemon and a dashboard in the test's process."""

import json
import re
from itertools import batched
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from flawline.common.errors import InputError
from flawline.core.frames import AlarmSignal, Frame, FrameLoss, LotChange, PositionSample
from flawline.daemon import archiver
from flawline.dashboard.training_jobs import TrainingJobRunner
from flawline.recipe.part import ShapeTolerances, parse_polygon
from flawline.recipe.segmentation import Node, SegmentationSettings
from tests.support.forkserver import run_forked
from tests.support.images import make_part_image, make_texture
from tests.support.pages import click_button, wait_for_scripts
from tests.support.processes import wait_until
from tests.support.recipes import write_threshold_recipe

pytestmark = [pytest.mark.browser, pytest.mark.slow]

BRACKET = "40,30 75,30 75,95 120,95 120,130 40,130"
BLIND_SEGMENTATION = SegmentationSettings(nodes=(Node("none", "binarize", parameters={"level": 254}),), min_area=5000)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def list_thumbnail_seqs(page):
    expect(page.locator("#details")).to_be_visible()
    return page.locator("[data-seq]").evaluate_all("buttons => buttons.map((button) => Number(button.dataset.seq))")


def count_clipped_tile_elements(page):
    script = "elements => elements.filter((element) => element.scrollWidth > element.clientWidth).length"
    return page.locator(".tiles *").evaluate_all(script)


def check_confirmation_uses_current_cluster_name(page, station, cluster_id):
    station.open_page(page, f"review?cluster={cluster_id}")
    seq = list_thumbnail_seqs(page)[0]
    station.control.name(cluster_id, "blister")
    press_keys(page, "Enter")
    expect(page.locator("#toast")).to_contain_text("no longer named spot")
    page.goto(f"{station.url}review?seq={seq}")
    expect(page.locator("#details h2")).to_have_text("blister")
    press_keys(page, "Enter")
    expect(page.locator("#details h2")).to_have_text("blister ✓")
    assert station.read_corrections() == [(seq, "blister")]


def check_enter_keeps_corrections_and_undo_reverts_them(page, station, cluster_id):
    page.goto(f"{station.url}review?cluster={cluster_id}&corrected=no")
    first, second, third, fourth, *_ = list_thumbnail_seqs(page)
    station.control.correct(second, "dent")  # the page does not show this correction
    press_keys(page, "0", "ArrowLeft", "Enter", "Enter", "0", "u")
    press_keys(page, "ArrowLeft", "0", "u", "ArrowRight")
    page.get_by_role("button", name="False alarm").focus()
    press_keys(page, "Enter")
    page.get_by_role("button", name="Undo").click()
    press_keys(page, "ArrowRight", "Enter")
    expect(page.locator(f'[data-seq="{fourth}"].corrected')).to_have_text("blister")
    assert station.read_corrections()[1:] == [
        (second, "dent"),
        (first, "artefact"),
        (third, "artefact"),
        (third, None),
        (second, "artefact"),
        (second, "dent"),
        (third, "artefact"),
        (third, None),
        (fourth, "blister"),
    ]


def check_correction_filters_and_label_keys(page):
    page.get_by_label("Corrected").select_option("yes")
    expect(page.locator("[data-seq]")).to_have_count(4)
    page.get_by_label("Class", exact=False).first.select_option("dent")
    expect(page.locator("[data-seq]")).to_have_text(["dent"])
    expect(page.locator("[data-label]")).to_have_text(["2 blister", "3 dent", "0 False alarm"])  # 1 was `spot`


def test_review_page_keeps_corrections_and_follows_renamed_cluster(page, station):
    with station.run_daemon(clustering={"batch": 50}):
        station.inspect_images([8] * 14)
        cluster_id = max(wait_until(station.control.clusters), key=lambda cluster: cluster.defects).id
        station.control.name(cluster_id, "spot")
        station.inspect_images([8] * 4)
        check_confirmation_uses_current_cluster_name(page, station, cluster_id)
        check_enter_keeps_corrections_and_undo_reverts_them(page, station, cluster_id)
        check_correction_filters_and_label_keys(page)


def test_lots_page_left_open_does_not_close_another_lot(page, station):
    page.on("dialog", lambda dialog: dialog.accept())
    with station.run_daemon():
        station.control.lot("first")
        station.open_page(page, "lots")
        station.control.lot("second")
        expect(page.locator("#stale-notice")).to_contain_text("The open lot is now second")
        page.get_by_role("button", name="Close lot").click()
        expect(page.locator("#toast")).to_contain_text("the open lot is now second, not first")
        assert station.control.status().lot == "second"


def test_lots_page_looks_up_every_defect_that_overlaps_range_and_refuses_range_past_end(page, station, daemon_harness):
    items = [LotChange("roll"), *[Frame(make_part_image(8))] * 9, Frame(make_part_image(0)), LotChange(None)]
    calibration = {"mm_per_px": 1, "mm_per_row": 10}
    daemon_harness.run_items(items, recipe=str(station.recipe_directory), mode="line", calibration=calibration)

    def look_up_range(begin, end):
        page.goto(f"{station.url}lots")
        for label, value in (("Lot", "roll"), ("From", begin), ("To", end)):
            page.get_by_label(label, exact=True).fill(value)
        page.keyboard.press("Enter")

    look_up_range("0.17", "0.18")  # the first four spots are centred on 0.16 m
    expect(page.locator(".gallery figure")).to_have_count(4)
    look_up_range("0", "7.68")
    expect(page.locator("body")).to_contain_text("48 of 64")
    csv_url = page.get_by_role("link", name="CSV").first.evaluate("link => link.href")
    assert len(page.request.get(csv_url).text().splitlines()) == 1 + 64
    look_up_range("500", "501")
    expect(page.locator(".message")).to_contain_text("runs from 0 to 9.6 m")


def test_roll_map_draws_outage_of_unknown_length_outside_lot(page, station):
    def make_frame(step, position):
        return Frame(make_part_image(1), position_sample=PositionSample(step=step, position=position))

    outage = FrameLoss(count=None, cause="camera")
    with station.run_daemon(mode="line"):
        station.inspect_items([make_frame(0, 0), outage, make_frame(96, 400), outage])
        station.open_page(page, "")
        page.wait_for_function("() => document.querySelector('#roll-map').data?.[0].x.includes(400)")
        traces = page.locator("#roll-map").evaluate("chart => chart.data.map(({ name, x }) => [name, x])")
    assert [96, 96, 400, 400, None] in map(list, batched(dict(traces)["uninspected"], 5, strict=True))
    assert sorted(dict(traces)["major"]) == pytest.approx([16, 416], abs=10)


def test_live_page_shows_whole_length_of_long_roll(page, station):
    with station.run_daemon(mode="line", calibration={"mm_per_px": 1, "mm_per_row": 10_000}):
        station.control.lot("roll")
        station.inspect_images([0] * 11)
        station.open_page(page, "")
        expect(page.locator("#length span")).to_have_text(re.compile(r"\d+,\d{3}\.\d m"))
        assert count_clipped_tile_elements(page) == 0


def test_live_page_warns_when_archive_has_skipped_rejects(page, station, monkeypatch):
    monkeypatch.setattr(archiver, "MAX_QUEUED_REJECT_BYTES", 0)
    station.recipe_directory = "starter"
    with station.run_daemon():
        station.inspect_images([1])
        station.open_page(page, "")
        expect(page.locator("#archive-notice")).to_contain_text("Not in the image archive: 1")


def make_bracket_image(quarter_turn_count):
    """Return `BRACKET` on a dark background, with a bright spot at (60, 110) in part coordinates."""
    mask = cv2.fillPoly(np.zeros((160, 160), np.uint8), [np.array(parse_polygon(BRACKET), np.int32)], 1)
    image = make_texture(160, 160) // np.where(mask, 1, 6).astype(np.uint8)
    return np.ascontiguousarray(np.rot90(cv2.circle(image, (60, 110), 4, 255, -1), quarter_turn_count))


def test_part_map_gathers_defects_of_open_lot_at_one_position_in_any_pose(page, station):
    tolerances = ShapeTolerances(8, 8, 8, 8, 8)
    part = {"outline": BRACKET, "tolerances": tolerances, "min_contrast": 20}
    zones = [{"name": "foot", "y": [100, 130], "on_part": True}, {"name": "corner", "x": [0, 4]}]
    write_threshold_recipe(station.recipe_directory, version=2, part=part, zones=zones)
    with station.run_daemon():
        station.inspect_items([Frame(make_bracket_image(0))])
        station.control.lot("brackets")
        station.inspect_items([Frame(make_bracket_image(count)) for count in range(4)])
        station.open_page(page, "")
        expect(page.locator("#part-map-legend li")).to_have_text(["4 unknown"])
        centres = page.locator("#part-map circle").evaluate_all(
            "dots => dots.map((dot) => [dot.cx.baseVal.value, dot.cy.baseVal.value])"
        )
        assert np.abs(np.subtract(centres, (60, 110))).max() <= 2
        expect(page.locator("#part-map polygon")).to_have_attribute("points", "0,100 159,100 159,129 0,129")


def check_verdict_is_stale_while_other_camera_is_lost(page, station):
    expect(page.locator("#verdict[data-stale]")).to_have_count(0)
    station.inspect_items([AlarmSignal("camera", True, "the camera was removed")], "left")
    expect(page.locator("#verdict[data-stale]")).to_have_count(1)


def test_live_page_combines_verdicts_of_cameras_and_links_to_part_page(page, station):
    write_threshold_recipe(station.recipe_directory, rules=[{"severity": "critical"}])
    with station.run_daemon(["left", "right"]):
        station.control.lot("batch")
        for camera, spot_count in (("right", 1), ("left", 0)):
            frames = [Frame(make_part_image(0), part_id="A"), Frame(make_part_image(spot_count, 1), part_id="B")]
            station.inspect_items(frames, camera)
        station.open_page(page, "?camera=right")
        expect(page.locator("#verdict > *")).to_have_text(["reject", "B", "left: ok · right: reject"])
        expect(page.locator("#yield dd")).to_have_text(["50.0%", "1 ok"])
        expect(page.locator("#pareto td")).to_have_text(["not classified", "1", "100%"])
        expect(page.locator("#score-chart .point")).to_have_count(2)
        expect(page.locator("#rejects img")).not_to_have_js_property("naturalWidth", 0)
        expect(page.locator("#archive-notice")).to_be_hidden()
        expect(page.locator("#preview .critical polygon")).to_have_count(1)
        assert len(page.request.get(f"{station.url}api/scores?whole_lot=true").json()) == 2
        assert "\r\nbatch,left,part,1" in (table := page.request.get(f"{station.url}report.csv?lot=batch").text())
        assert table.count(",ok,reject\r\n") == 1
        check_verdict_is_stale_while_other_camera_is_lost(page, station)
    page.locator("#rejects a").click()
    expect(page.locator("header")).to_have_text("Part B Verdict reject")
    expect(page.locator(".part-image")).to_have_count(2)
    expect(page.locator(".part-image .critical")).to_have_count(1)
    expect(page.locator("h2")).to_have_text(["right: reject", "left: ok"])
    page.get_by_label("Outlines").uncheck()
    expect(page.locator(".part-image .critical")).to_be_hidden()
    page.get_by_role("link", name="batch").first.click()
    expect(page.locator("h1")).to_have_text("Lot batch")
    expect(page.get_by_role("row").filter(has_text=re.compile(r"B.*reject", re.DOTALL)).first).to_be_visible()
    page.get_by_role("link", name="Lots").click()
    expect(page.locator(".rejects div")).to_have_text(["left: 0", "right: 1"])


def test_part_page_shows_own_verdict_and_opens_part_of_earlier_product_in_editor(page, station, tmp_path):
    write_threshold_recipe(tmp_path / "other", product="other")
    with station.run_daemon():
        station.inspect_items([Frame(make_part_image(1), part_id="outside")])
        station.control.lot("batch")
        station.inspect_items([Frame(make_part_image(1, 1), part_id="bad"), Frame(make_part_image(0), part_id="good")])
        station.control.recipe(tmp_path / "other")
        wait_until(lambda: "Annotate this image" in page.request.get(f"{station.url}report?part=good").text())
        station.open_page(page, "report?part=good")
        expect(page.locator("header")).to_have_text("Part good Verdict ok")
        expect(page.locator(".gallery figure")).to_have_count(0)
        page.goto(f"{station.url}review?seq={station.read_events('defect')[0]['seq']}")
        page.get_by_role("link", name="outside").click()
        expect(page.locator("header")).to_have_text("Part outside Verdict reject")
        expect(page.locator(".gallery figure")).to_have_count(1)
        page.get_by_role("link", name="Annotate this image").click()
        expect(page.locator("#image-title")).to_have_text("New image: part outside")
        expect(page.get_by_label("Product")).to_have_value("bright")


def test_live_page_with_two_cameras_shows_lot_grade_full_name_and_selected_camera(page, station):
    lot_name = "WAREHOUSE-2027-01-07-ORDER-48151623-ROLL-0042-MORNING-SHIFT-WEST"
    with station.run_daemon(["left", "right"]):
        station.control.lot(lot_name)
        station.inspect_images([0], "left")
        station.inspect_images([2], "right")
        assert station.control.status().cameras["left"].summary.grade == "ok"
        station.open_page(page, "")
        expect(page.locator("#grade dd").first).to_have_text("reject")
        expect(page.locator("#rate")).to_contain_text("Frames/s, left")
        expect(page.locator("#lot dd").first).to_have_text(lot_name)
        expect(page.locator("#parts span")).to_have_text("2")
        page.evaluate("document.querySelector('#parts span').textContent = '1,234,567'")
        assert count_clipped_tile_elements(page) == 0

        page.get_by_role("link", name="Review").click()
        expect(page.locator("#search-status")).to_have_text("No defect matches.")
        wait_for_scripts(page)
        page.get_by_label("Camera").select_option("right")
        expect(page.locator("[data-seq]")).to_have_count(2)
        page.go_back()
        expect(page.locator("#search-status")).to_have_text("No defect matches.")
        expect(page.get_by_label("Camera")).to_have_value("left")


def test_pages_opened_without_daemon_recover_and_show_plain_messages(page, browser, station):
    page.goto(f"{station.url}lots")
    expect(page.locator(".message")).to_have_text("There are no records yet, because the daemon has not run.")
    with browser.new_page() as teach_page:
        teach_page.goto(f"{station.url}teach")
        expect(teach_page.locator(".message")).to_have_text("The daemon is not running.")
        with station.run_daemon():
            expect(teach_page.get_by_role("button", name="Teach again")).to_be_enabled()
            expect(page.get_by_role("button", name="Start")).to_be_enabled()
    page.get_by_label("Name of the next lot").fill("roll")
    click_button(page, "Start")
    expect(page.locator("#toast")).to_have_text("The daemon is not running.")
    page.route("**/api/lot?*", lambda route: route.abort())
    click_button(page, "Start")
    expect(page.locator("#toast")).to_have_text("The dashboard server does not respond.")


def run_job_command(_runner, arguments):
    """Replace training with a recipe that finds nothing, and run any other command without its start-up time."""
    if arguments[0] != "train":
        return run_forked(arguments, Path.cwd()).stdout
    output_directory = Path(arguments[1].removeprefix("--out="))
    return json.dumps({"recipe": write_threshold_recipe(output_directory, segmentation=BLIND_SEGMENTATION)})


def fail_job_command(_runner, arguments):
    raise InputError(f"{arguments[-1]}: the CNN would forget knot; add --corrections {arguments[-1]}")


def check_teaching_without_feedback_is_refused(page, station, data_dir):
    station.open_page(page, "teach")
    click_button(page, "Teach again")
    expect(page.locator("#toast")).to_contain_text("There is nothing to learn from yet")
    assert not station.control.status().recording
    assert not list(data_dir.glob("**/*.mcap"))


def start_job_on_recording(page):
    page.get_by_label("Compare on").select_option(index=1)
    click_button(page, "Teach again")


def test_teach_page_compares_with_running_recipe_and_keeps_result_after_failures(
    page, station, daemon_harness, tmp_path, monkeypatch
):
    write_threshold_recipe(tmp_path / "blind", segmentation=BLIND_SEGMENTATION)
    with station.run_daemon():
        check_teaching_without_feedback_is_refused(page, station, daemon_harness.data_dir)
        station.control.record()
        station.inspect_images([8, 8])
        station.control.recipe(tmp_path / "blind")
        station.inspect_images([8, 8])  # the recording lacks these defects, but the running recipe finds them
        station.control.stop_recording()
        station.control.recipe(station.recipe_directory)
        station.control.correct(station.read_events("defect")[0]["seq"], "spot")

        monkeypatch.setattr(TrainingJobRunner, "_run_command", run_job_command)
        station.open_page(page, "teach")
        start_job_on_recording(page)
        expect(page.locator("#job[data-step=done] #lost img")).to_have_count(32)
        expect(page.locator("#job")).to_contain_text(re.compile(r"Parts reject → ok\s*4"))
        for image in (page.locator("#lost img").first, page.locator("#lost img").last):
            image.scroll_into_view_if_needed()
            expect(image).not_to_have_js_property("naturalWidth", 0)

        monkeypatch.setattr(TrainingJobRunner, "_run_command", fail_job_command)
        start_job_on_recording(page)
        expect(page.locator("#job .message")).to_have_text("the line's data: the CNN would forget knot")
        page.locator("[name=duration]").fill("600")
        click_button(page, "Teach again")
        click_button(page, "Cancel")
        expect(page.locator("#job .message")).to_have_text("The job was cancelled.")
        expect(page.locator("#lost img")).to_have_count(32)
        click_button(page, "Switch to the new recipe")
        expect(page.locator("#previous-job")).to_contain_text("It is running")
