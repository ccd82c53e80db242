"""run, subscribe, events, inspect and demo, and the handling of bad input."""

import os
import socket
import subprocess
import sys
import tomllib

import cv2
import pytest

from flawline.common.errors import InputError
from flawline.daemon.config import load_config
from tests.support.events import parse_json_lines
from tests.support.images import make_part_image, write_images
from tests.support.processes import wait_until
from tests.support.timeouts import SUBSCRIBER_WAIT_CONSTANTS

RUN_ARGUMENTS = ["run", "--source", "synthetic:", "--frames", 1]


def test_version_flag_prints_project_version(run_flawline, pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert run_flawline("--version").stdout == f"flawline {project['version']}\n"


@pytest.mark.slow
def test_command_reports_no_triton_leak_at_exit_after_daemon_froze_objects():
    program = "import gc, triton; from flawline.cli import main; gc.freeze(); main()"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_subscribe_and_events_print_same_events_for_one_run(run_flawline, daemon_harness, tmp_path):
    write_images(tmp_path / "site/images", a=make_part_image(2), b=make_part_image(0))
    config_lines = [
        'source = "files:images"',
        'recipe = "starter"',
        "loops = 9",
        f'publish = "{daemon_harness.endpoint}"',
        'data_dir = "d"',
    ]
    (tmp_path / "site/line.toml").write_text("\r\n".join(config_lines), encoding="utf-8-sig")
    subscriber = daemon_harness.spawn_subscriber(8)
    result = run_flawline("run", "site/line.toml", "--loops", 2, constants=SUBSCRIBER_WAIT_CONSTANTS)
    (summary,) = parse_json_lines(result.stdout)
    assert (summary["frames"], summary["lost_frames"], summary["defects"]) == (4, 0, 4)
    assert summary["megapixels_per_s"] > 0
    assert summary["latency_ms_p99"] > 0
    assert subscriber.communicate(timeout=30)[0] == run_flawline("events", "site/d").stdout
    parts = parse_json_lines(run_flawline("events", "site/d", "--from", 4, "--topic", "part").stdout)
    assert [event["seq"] for event in parts] == [4, 7, 8]
    assert len(run_flawline("events", "site/d", "--csv", "--crops", "crops").stdout.splitlines()) == 9
    assert sorted(os.listdir(tmp_path / "crops")) == ["1.png", "2.png", "5.png", "6.png"]


def test_inspect_writes_masks_and_overlays(run_flawline, tmp_path):
    write_images(tmp_path / "in/sub", b=make_part_image(0))
    cv2.imwrite(str(tmp_path / "in/a.v2.bmp"), make_part_image(2))
    (tmp_path / "in/z.png").write_bytes(b"")
    results = parse_json_lines(run_flawline("inspect", "starter", "in", "--masks", "m", "--overlays", "o").stdout)
    assert [(result["image"], result["verdict"], len(result["defects"])) for result in results] == [
        ("in/a.v2.bmp", "reject", 2),
        ("in/sub/b.png", "ok", 0),
        ("in/z.png", "uninspected", 0),
    ]
    assert results[1]["score"] <= 0 < results[0]["score"]
    assert cv2.connectedComponents(cv2.imread(str(tmp_path / "m/a.v2.png"), cv2.IMREAD_GRAYSCALE))[0] == 3
    assert not cv2.imread(str(tmp_path / "m/sub/b.png")).any()
    assert (tmp_path / "o/sub/b.png").exists()
    assert "among the images" in run_flawline("inspect", "starter", "in", "--masks", "in", code=2).stderr


@pytest.mark.network
def test_demo_detects_and_classifies_defects(run_flawline):
    result = run_flawline("demo", "--frames", 300, "--rate", 150)
    (summary,) = parse_json_lines(result.stdout)
    assert summary["defects"] > 100
    assert summary["uninspected_frames"] < 0.05 * summary["frames"]
    assert "fuzzball" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RUN_ARGUMENTS, "typo.toml"], "typo.toml: unknown key `recipie`; did you mean `recipe`?"),
        ([*RUN_ARGUMENTS], "recipe: not given"),
        ([*RUN_ARGUMENTS, "--recipe", "nowhere"], "nowhere: no recipe there"),
        ([*RUN_ARGUMENTS, "--mode", "web"], "'web' is not one of"),
        (["events", "nowhere"], "holds no journal"),
        (["subscribe", "5555"], "not an endpoint"),
        (["ctl", "name", "hole", "x"], "CLUSTER"),
        (["ctl", "restart"], "No such command 'restart'"),
        (
            ["train", "in", "--out", "r"],
            "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors",
        ),
    ],
)
def test_command_reports_bad_input_in_one_line_and_writes_nothing(run_flawline, tmp_path, arguments, message):
    (tmp_path / "typo.toml").write_text('recipie = "starter"')
    write_images(tmp_path / "in/good", a=make_part_image())
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "in")}
    result = run_flawline(*arguments, code=2, env=environment)
    *preceding_lines, error_line = result.stderr.splitlines()
    assert message in error_line
    assert not preceding_lines or arguments[0] == "train"  # which first prints its dataset summary
    assert not result.stdout
    assert sorted(os.listdir(tmp_path)) == ["in", "typo.toml"]


def test_daemon_rejects_endpoint_that_is_in_use_or_exposed(daemon_harness, tmp_path):
    (tmp_path / "file").write_text("content")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp_server,
        socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX),
    ):
        for endpoint, message in [
            (f"tcp://127.0.0.1:{tcp_server.getsockname()[1]}", "in use"),
            (f"ipc://{tmp_path}/s", "another program"),
            (f"ipc://{tmp_path}/file", "not a socket"),
            ("tcp://*:5555", "CURVE"),
            ("tcp://127.0.0.1:99999", "not an endpoint"),
        ]:
            with pytest.raises(InputError, match=message):
                daemon_harness.create_daemon("synthetic:", publish=endpoint)
    assert sorted(os.listdir(tmp_path)) == ["file", "s"]
    assert (tmp_path / "file").read_text() == "content"


def test_daemon_continues_when_second_daemon_is_rejected(daemon_harness, tmp_path):
    with daemon_harness.run_in_background("synthetic:width=512", rate=50) as daemon:
        with pytest.raises(InputError, match="another daemon"):
            daemon_harness.create_daemon("synthetic:", publish="tcp://127.0.0.1:*")
        with pytest.raises(InputError, match="in use"):
            daemon_harness.create_daemon("synthetic:", data_dir=str(tmp_path / "second"))
        frame_count = daemon.get_status().counters.frames
        wait_until(lambda: daemon.get_status().counters.frames > frame_count)
        assert os.path.exists(daemon_harness.endpoint.removeprefix("ipc://"))


def test_example_config_loads(pytestconfig):
    assert load_config(pytestconfig.rootpath / "examples/line.toml", {}).cameras["camera"].mode == "line"
