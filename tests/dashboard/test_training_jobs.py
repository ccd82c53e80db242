from types import SimpleNamespace

import pytest

from flawline.client import Control
from flawline.dashboard.training_jobs import RetrainingJob, TrainingJobRunner, estimate_required_speed
from flawline.training.networks.weights import HUB_UNREACHABLE
from tests.support.processes import wait_until


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["area", "line"])
def test_required_speed_follows_pixel_rate_of_line(daemon_harness, mode):
    control = Control(daemon_harness.data_dir)
    with daemon_harness.run_in_background("synthetic:width=1024,rows=500", rate=10, mode=mode):
        wait_until(control.picture)
        expected_speed = pytest.approx(1.5 * 10 * 1024 * 500 / 1e6, rel=0.2)
        assert wait_until(lambda: estimate_required_speed(control) == expected_speed, timeout_s=30)


@pytest.mark.parametrize(("warning", "expected"), [(HUB_UNREACHABLE, True), ("another warning", False)])
def test_job_lacks_pretrained_weights_when_successful_command_warns_of_hub(tmp_path, monkeypatch, warning, expected):
    (tmp_path / "nice").write_text(f"#!/bin/sh\necho '{warning}' >&2")
    (tmp_path / "nice").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    job_runner = TrainingJobRunner(SimpleNamespace(data_dir=tmp_path))
    job_runner.job = RetrainingJob(name="job", camera="camera", old_recipe_hash="0")
    job_runner._run_command(["teach"])
    assert job_runner.job.lacks_pretrained_weights == expected
