"""Training jobs: record the line, train a recipe, and replay the recording with it, at the lowest CPU priority."""

import logging
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from flawline.client import Control
from flawline.common.data_directory import DataLayout
from flawline.common.errors import InputError
from flawline.common.files import resolve_subdirectory, write_atomically
from flawline.dashboard.comparison import RecipeComparison, ReplayResult, compare_replays
from flawline.dashboard.connection import DaemonConnection
from flawline.dashboard.messages import HUB_UNREACHABLE_CAUSE, format_page_message
from flawline.recipe.model import Recipe
from flawline.recording.compare import Difference
from flawline.recording.reader import Recording

JOB_FILENAME = "job.json"
REPORT_PATHS = ("recipe/validation.html", "recipe-validation.html")
"""Where in the job's directory `teach` writes the report of a recipe that it delivers, and of one that it refuses."""
MAX_STORED_JOBS = 10
RECORDING_SYNC_DELAY_S = 1.5
"""A recording that is left running has synced its frames to disk after this long."""
CANCELLED_MESSAGE = "The job was cancelled."
CRASH_MESSAGE = "The job ended unexpectedly. The dashboard's log has the details."
INPUT_ERROR_STATUS = 2
SPEED_HEADROOM = 1.5
MAX_REQUIRED_SPEED = 800
"""Megapixels per second. A source without a rate runs as fast as its recipe does, which a new one need not exceed."""

log = logging.getLogger(__name__)


class RetrainingRequest(msgspec.Struct):
    """A user's options. If `recording` names no file, the job records the line for `duration_s`."""

    recording: str = ""
    duration_s: Annotated[float, msgspec.Meta(ge=1, le=600)] = 10
    budget_s: Annotated[float, msgspec.Meta(ge=5, le=3600)] = 180


class RetrainingInputs(NamedTuple):
    """What a job starts from. Unless `retrain_segmentation` is true, it trains only the CNN."""

    camera: str
    recipe_hash: str
    dataset_path: str | None
    retrain_segmentation: bool
    new_product: str = ""
    """If it is given, the job teaches this product from its images alone, and compares nothing."""
    settings_source: Recipe | None = None
    """The recipe whose user settings that of `new_product` keeps."""


class RateEstimate(msgspec.Struct):
    """A rate with its 95% interval over `count` parts."""

    value: float
    low: float
    high: float
    count: int


class TrainingSummary(msgspec.Struct):
    """The output of `teach` or `train`. Only `teach` has the fields after `recipe`."""

    recipe: str
    detector: str = ""
    recall: RateEstimate | None = None
    false_alarms: RateEstimate | None = None


class RetrainingJob(msgspec.Struct):
    """The progress and result of a job, as stored in its `JOB_FILENAME`."""

    name: str
    camera: str
    old_recipe_hash: str = msgspec.field(name="old")
    step: Literal["recording", "teaching", "comparing", "done", "failed"] = "recording"
    error: str = ""
    new_recipe_hash: str = msgspec.field(name="new", default="")
    comparison: RecipeComparison | None = None
    summary: TrainingSummary | None = None
    lacks_pretrained_weights: bool = False
    """Whether any pretrained weights that the recipe would use were unavailable."""


def estimate_required_speed(control: Control) -> float:
    """Return the megapixels per second that a recipe must inspect to keep up with all cameras, with headroom."""
    pixels_per_s = 0.0
    for name, camera in control.status().cameras.items():
        if preview := control.picture(camera=name):
            pixels_per_s += camera.frames_per_s * preview.width * camera.row / max(camera.frame, 1)
    return min(max(SPEED_HEADROOM * pixels_per_s / 1e6, 1), MAX_REQUIRED_SPEED)


class TrainingJobRunner:
    """Runs one job at a time on a background thread. `job` is the latest one.

    `finished_jobs` has each camera's latest successful job. Each successful job has a subdirectory in the data
    directory, and the latest `MAX_STORED_JOBS` are retained.
    """

    def __init__(self, connection: DaemonConnection) -> None:
        self.job: RetrainingJob | None = None
        self.finished_jobs: dict[str, RetrainingJob] = {}
        self._failed_reports: dict[str, bytes | None] = {}
        self._connection = connection
        self._layout = DataLayout(connection.data_dir)
        self._directory = self._layout.taught_directory
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        for path in sorted(self._directory.glob(f"*/{JOB_FILENAME}")):
            with suppress(OSError, ValueError):
                self.job = msgspec.json.decode(path.read_bytes(), type=RetrainingJob)
                self.finished_jobs[self.job.camera] = self.job

    @property
    def is_busy(self) -> bool:
        return bool(self.job and self.job.step not in ("done", "failed"))

    def get_recipe_directory(self, job: RetrainingJob) -> Path:
        """Return the directory of the recipe that `job` trains."""
        return self._directory / job.name / "recipe"

    def read_report(self, job: RetrainingJob) -> bytes | None:
        """Return the HTML validation report of `job`, or None. Of the failed jobs, only the latest keeps its report."""
        paths = (self._directory / job.name / relative_path for relative_path in REPORT_PATHS)
        return next((path.read_bytes() for path in paths if path.is_file()), self._failed_reports.get(job.name))

    def start_job(self, inputs: RetrainingInputs, request: RetrainingRequest) -> None:
        """Start a job. Raise `InputError` if one is running."""
        recording_path = None
        if request.recording:
            recording_path = resolve_subdirectory(self._layout.recordings_directory, request.recording, "recording")
        with self._lock:
            if self.is_busy:
                raise InputError("A teaching job is already running; wait for it, or cancel it.")
            self._cancelled.clear()
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
            self.job = RetrainingJob(name=name, camera=inputs.camera, old_recipe_hash=inputs.recipe_hash)
            if inputs.new_product:
                self.job.step = "teaching"
            arguments = (self.job, inputs, request, recording_path)
            self._thread = threading.Thread(target=self._run_job, args=arguments, daemon=True)
            self._thread.start()

    def cancel_job(self, name: str | None = None) -> None:
        """Cancel the running job, if any, and wait until it has ended. With `name`, cancel no other job."""
        with self._lock:
            if self.job and name not in (None, self.job.name):
                return
            self._cancelled.set()
            if self._process:
                self._process.kill()
        if self._thread:
            self._thread.join()

    def _run_job(
        self, job: RetrainingJob, inputs: RetrainingInputs, request: RetrainingRequest, recording_path: Path | None
    ) -> None:
        scratch_directory = self._directory / "scratch"
        recording_directory = scratch_directory / "recording"
        try:
            shutil.rmtree(scratch_directory, ignore_errors=True)
            recording_directory.mkdir(parents=True)
            if inputs.settings_source:  # `teach` keeps the user settings of the recipe that it replaces
                inputs.settings_source.save(self.get_recipe_directory(job))
            if not inputs.new_product:
                for path in [recording_path] if recording_path else self._record_line(request.duration_s):
                    shutil.copy(path, recording_directory)  # the daemon may still append to the original, or delete it
            job.step = "teaching"
            job.summary = self._train_recipe(job, inputs, request.budget_s, recording_directory)
            job.new_recipe_hash = job.summary.recipe
            if not inputs.new_product:
                job.step = "comparing"
                job.comparison = self._compare_recipes(job, recording_directory, scratch_directory)
            self._store_job(msgspec.structs.replace(job, step="done"))
        except (InputError, OSError) as error:
            log.warning("teaching did not finish: %s", error)
            job.error = format_page_message(str(error), self._connection.data_dir)
        except Exception:
            log.exception("teaching did not finish")
            job.error = CRASH_MESSAGE
        shutil.rmtree(scratch_directory, ignore_errors=True)
        if job.error:
            self._failed_reports = {job.name: self.read_report(job)}
            shutil.rmtree(self._directory / job.name, ignore_errors=True)
        job.step = "failed" if job.error else "done"

    def _store_job(self, job: RetrainingJob) -> None:
        write_atomically(self._directory / job.name / JOB_FILENAME, msgspec.json.encode(job))
        self.finished_jobs[job.camera] = job
        retained_names = {finished_job.name for finished_job in self.finished_jobs.values()}
        for expired_directory in sorted(self._directory.glob("[0-9]*"))[:-MAX_STORED_JOBS]:
            if expired_directory.name not in retained_names:
                shutil.rmtree(expired_directory, ignore_errors=True)

    def _record_line(self, duration_s: float) -> list[Path]:
        """Record for `duration_s`, and return the files. A recording that was already running is not stopped."""
        control = self._connection.control
        running_recording = control.status().recording
        initial = running_recording or control.record().recording
        try:
            self._cancelled.wait(duration_s + RECORDING_SYNC_DELAY_S if running_recording else duration_s)
        finally:
            final = (control.status() if running_recording else control.stop_recording()).recording
        if self._cancelled.is_set():
            raise InputError(CANCELLED_MESSAGE)
        if not (initial and initial.file and final and final.file):
            raise InputError("Nothing could be recorded; check the disk's free space.")
        first_path = Path(initial.file)
        last_path = Path(final.file)
        paths = {path for path in last_path.parent.glob("*.mcap") if first_path <= path <= last_path}
        return sorted(paths | {last_path})

    def _train_recipe(
        self, job: RetrainingJob, inputs: RetrainingInputs, budget_s: float, recording_directory: Path
    ) -> TrainingSummary:
        """Run `teach` or `train`, and return its output. Without the model hub, the classifier gets random filters."""
        data_dir = self._connection.data_dir
        if inputs.retrain_segmentation:
            scope = f"--product={inputs.new_product}" if inputs.new_product else f"--recording={recording_directory}"
            arguments = ["teach", f"--budget={budget_s}", scope]
            arguments.append(f"--min-speed={estimate_required_speed(self._connection.control):.0f}")
        else:
            arguments = ["train"]
        arguments += [f"--out={self.get_recipe_directory(job)}", f"--camera={job.camera}"]
        if weights_directory := self._connection.settings.weights:
            arguments.append(f"--weights={weights_directory}")
        if inputs.dataset_path:
            arguments += [f"--corrections={data_dir}", str(Path(inputs.dataset_path).absolute())]
        else:
            arguments.append(str(data_dir))
        try:
            output = self._run_command(arguments)
        except InputError as error:
            if HUB_UNREACHABLE_CAUSE not in str(error):
                raise
            output = self._run_command([*arguments, "--weights=none"])
        return msgspec.json.decode(output, type=TrainingSummary)

    def _compare_recipes(
        self, job: RetrainingJob, recording_directory: Path, scratch_directory: Path
    ) -> RecipeComparison:
        """Compare the new recipe with the running one, which is replayed too unless it made the whole recording."""

        def replay_recipe(recipe_directory: Path, name: str) -> ReplayResult:
            arguments = ["replay", str(recording_directory), "--compare", f"--data-dir={scratch_directory / name}"]
            output = self._run_command([*arguments, f"--recipe={recipe_directory}", f"--camera={job.camera}"])
            return ReplayResult(msgspec.json.Decoder(Difference).decode_lines(output), scratch_directory / name)

        new_replay = replay_recipe(self.get_recipe_directory(job), "new")
        recording = Recording(recording_directory)
        old_replay = None
        if any(step.snapshot.recipe.hash != job.old_recipe_hash for step in recording.read_steps(job.camera)):
            old_replay = replay_recipe(self._layout.get_recipe_directory(job.old_recipe_hash), "old")
        return compare_replays(old_replay, new_replay, self._connection.data_dir, recording.get_scan_mode(job.camera))

    def _run_command(self, arguments: list[str]) -> str:
        """Run `flawline` with `arguments`, and return its standard output."""
        command = ["nice", "-n", "19", sys.executable, "-m", "flawline", *arguments]
        with self._lock:
            if self._cancelled.is_set():
                raise InputError(CANCELLED_MESSAGE)
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
            self._process = process
        stdout, stderr = process.communicate()
        with self._lock:
            self._process = None
        if self._cancelled.is_set():
            raise InputError(CANCELLED_MESSAGE)
        if self.job and HUB_UNREACHABLE_CAUSE in stderr:  # from good images alone, `teach` only warns
            self.job.lacks_pretrained_weights = True
        has_differences = process.returncode == 1 and stdout  # a traceback also has this status, but no output
        if process.returncode == 0 or has_differences:
            return stdout
        log.warning("%s", stderr.strip())
        if process.returncode != INPUT_ERROR_STATUS:
            raise InputError(CRASH_MESSAGE)
        raise InputError(stderr.strip().rpartition("\n")[2].removeprefix("flawline: "))
