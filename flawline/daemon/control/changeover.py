"""Changes the recipe and the lot of running cameras. Each request takes effect on all of its cameras, or on none."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from functools import partial
from typing import NamedTuple

from msgspec import UNSET

from flawline.acquisition.camera import check_colour_mode
from flawline.common.errors import InputError
from flawline.common.files import parse_user_path
from flawline.core.frames import LotChange
from flawline.daemon.config import DaemonConfig
from flawline.daemon.control.actions import COMMAND_TIMEOUT_S, wait_for_result
from flawline.daemon.control.lot_checks import check_expected_lot, check_lot_is_not_closed, select_common_lot
from flawline.daemon.pipeline.camera_pipeline import CameraPipeline
from flawline.daemon.pipeline.checkpoint import RecipeOverride
from flawline.daemon.pipeline.resources import archive_recipe
from flawline.daemon.pipeline.signals import Changeover, PendingAction
from flawline.daemon.pipeline.transaction import ChangePoint, ChangeSignal, CommitBarrier
from flawline.inspection.inspector import Inspector
from flawline.inspection.loading import load_recipe
from flawline.journal.reader import JournalReader, make_clusters_key
from flawline.protocol.requests import ExpectedLot, resolve_recipe_path
from flawline.recipe.settings import RecipeSettings

UNCHANGED_MESSAGE = "nothing was changed; check the camera and try again"


class _PreparedChange(NamedTuple):
    pipeline: CameraPipeline
    signal: ChangeSignal
    settings: RecipeSettings | None = None
    """The settings of the new recipe, or None if only the lot changes."""
    configured_path: str | None = None


class ChangeoverManager:
    """Loads and validates recipes on the caller's thread. `reload_config` returns the config file's current content."""

    def __init__(
        self, config: DaemonConfig, reload_config: Callable[[], DaemonConfig], pipelines: Sequence[CameraPipeline]
    ) -> None:
        self._config = config
        self._data_dir = parse_user_path(config.data_dir)
        self._reload_config = reload_config
        self._pipelines = pipelines
        self._configured_paths = {name: resolve_recipe_path(camera.recipe) for name, camera in config.cameras.items()}
        self._lock = threading.Lock()
        self._submitted_signals: list[ChangeSignal] = []

    def set_initial_lot(self, lot_name: str | None) -> None:
        """Put the first frame of every camera into the lot `lot_name`. Call it before the pipelines start.

        Without `lot_name`, cameras that were stored in different lots, such as a new camera, continue in one.
        """
        with closing(JournalReader(self._data_dir)) as journal:
            check_lot_is_not_closed(journal, lot_name)
            lot_name = lot_name or select_common_lot(journal, self._pipelines)
        self._submit_changes(
            [
                _PreparedChange(pipeline, PendingAction(LotChange(lot_name)))
                for pipeline in self._pipelines
                if pipeline.initial_lot_name != lot_name
            ]
        )

    def change_recipes(self, recipe_paths: Mapping[str, str | None]) -> None:
        """Switch each camera in `recipe_paths` to that recipe, and return once the change is in the journal.

        For a path of None, load the recipe that the config file names if that has changed, and otherwise reload the
        one in use. After an `InputError` about a recipe or a camera, nothing has changed.
        """
        with self._lock:
            self._wait_for_commit("the previous change")
            self._apply_changes(self._prepare_changes(recipe_paths, {}), "changeover")

    def change_lot(
        self, lot_name: str | None, recipe_paths: Mapping[str, str], expected_lot: ExpectedLot = UNSET
    ) -> None:
        """Start the lot `lot_name`, unless it is open. `expected_lot` is as in `LotRequest`.

        The cameras in `recipe_paths` switch to that recipe at the same stream position.
        """
        with self._lock:
            self._wait_for_commit("the previous change")
            open_lots = {pipeline.name: pipeline.get_status().lot for pipeline in self._pipelines}
            check_expected_lot(open_lots.values(), expected_lot)
            with closing(JournalReader(self._data_dir)) as journal:
                check_lot_is_not_closed(journal, lot_name)
            lot_changes = {camera: LotChange(lot_name) for camera, name in open_lots.items() if name != lot_name}
            self._apply_changes(self._prepare_changes(recipe_paths, lot_changes), "lot change")

    def _prepare_changes(
        self, recipe_paths: Mapping[str, str | None], lot_changes: Mapping[str, LotChange]
    ) -> list[_PreparedChange]:
        changes = []
        for pipeline in self._pipelines:
            lot_change = lot_changes.get(pipeline.name)
            if pipeline.name in recipe_paths:
                changes.append(self._prepare_changeover(pipeline, recipe_paths[pipeline.name], lot_change))
            elif lot_change:
                changes.append(_PreparedChange(pipeline, PendingAction(lot_change)))
        return changes

    def _prepare_changeover(
        self, pipeline: CameraPipeline, requested_path: str | None, lot_change: LotChange | None
    ) -> _PreparedChange:
        configured_path = self._read_configured_path(pipeline, is_required=not requested_path)
        if requested_path:
            recipe_path = resolve_recipe_path(requested_path)
        else:
            recipe_path = self._select_reload_path(pipeline, configured_path)
        inspector = Inspector(load_recipe(recipe_path), self._config.provider)
        settings = inspector.recipe.settings
        pipeline.config.validate_recipe(inspector)
        check_colour_mode(pipeline.camera, settings.input)
        with closing(JournalReader(self._data_dir)) as journal:
            cluster_parts = journal.read_state(make_clusters_key(pipeline.name, settings.product))
        pipeline.state.preload_clusters(inspector, cluster_parts)  # refuses the changeover if they are damaged
        archive_recipe(inspector.recipe, self._data_dir)
        override = None
        if recipe_path != configured_path:
            override = RecipeOverride(hash=inspector.recipe.hash, path=recipe_path, configured_path=configured_path)
        signal = Changeover(inspector=inspector, recipe_override=override, lot_change=lot_change)
        return _PreparedChange(pipeline, signal, settings, configured_path)

    def _apply_changes(self, changes: Sequence[_PreparedChange], operation: str) -> None:
        proposal = _ChangeProposal()
        try:
            proposal.reach_change_points(changes)
        except BaseException:
            proposal.roll_back()
            raise
        self._submit_changes(changes)
        proposal.is_accepted.set_result(True)
        for change in changes:
            if change.configured_path:
                self._configured_paths[change.pipeline.name] = change.configured_path
        self._wait_for_commit(operation)

    def _submit_changes(self, changes: Sequence[_PreparedChange]) -> None:
        self._submitted_signals = [change.signal for change in changes]
        barrier = CommitBarrier({change.pipeline.name: change.signal for change in changes})
        for change in changes:
            change.pipeline.submit_change(barrier)

    def _wait_for_commit(self, operation: str) -> None:
        for signal in self._submitted_signals:
            wait_for_result(signal.committed, operation)

    def _read_configured_path(self, pipeline: CameraPipeline, is_required: bool) -> str:
        """Return the config file's recipe path. Unless `is_required`, an invalid file gives the last known path."""
        try:
            camera_config = self._reload_config().cameras.get(pipeline.name, pipeline.config)
            return resolve_recipe_path(camera_config.recipe)
        except InputError:
            if is_required:
                raise
            return self._configured_paths[pipeline.name]

    def _select_reload_path(self, pipeline: CameraPipeline, configured_path: str) -> str:
        override = pipeline.state.checkpoint.recipe_override
        if override and configured_path == self._configured_paths[pipeline.name]:
            return override.path
        return configured_path


class _ChangeProposal:
    """The first phase of one change. The cameras' streams wait until `is_accepted` has a result."""

    def __init__(self) -> None:
        self.is_accepted: Future[bool] = Future()
        self._points_by_settings_request: dict[Future[None], ChangePoint] = {}

    def reach_change_points(self, changes: Sequence[_PreparedChange]) -> None:
        """Return once each camera waits at its change point. Raise `InputError` if one refuses or does not respond.

        Cameras that need new settings come first, so that the others keep inspecting during that slow step.
        """
        requests: list[tuple[str, Future[None]]] = []
        for pipeline, _, settings, _ in filter(_needs_device_settings, changes):
            assert pipeline.hardware
            assert settings
            point = ChangePoint(self.is_accepted, previous_settings=pipeline.state.recipe.settings)
            request = pipeline.hardware.apply_settings(settings.device, point, settings.input)
            self._points_by_settings_request[request] = point
            requests += [(pipeline.name, request), (pipeline.name, point.reached)]
        _wait_for_cameras(requests)
        reconfigured_cameras = {camera for camera, _ in requests}
        for pipeline, _, settings, _ in changes:
            if pipeline.name not in reconfigured_cameras:
                configure_source = partial(pipeline.set_recipe_bits, settings) if settings else None
                point = ChangePoint(self.is_accepted, configure_source=configure_source)
                pipeline.submit_signal(point)
                requests.append((pipeline.name, point.reached))
        _wait_for_cameras(requests)

    def roll_back(self) -> None:
        """Let the streams continue unchanged, and wait for the cameras that took new settings to restore their own."""
        self.is_accepted.set_result(False)
        points = self._points_by_settings_request
        answered_requests = wait(points, COMMAND_TIMEOUT_S).done
        wait([points[request].restored for request in answered_requests if not request.exception()], COMMAND_TIMEOUT_S)


def _needs_device_settings(change: _PreparedChange) -> bool:
    hardware = change.pipeline.hardware
    if not (change.settings and hardware) or change.pipeline.has_ended:
        return False
    current = change.pipeline.state.recipe.settings
    # The two differ while the camera is being restored after a refused changeover.
    in_force = [(current.device, current.input), (hardware.recipe_settings, hardware.colour_mode)]
    return any(pair != (change.settings.device, change.settings.input) for pair in in_force)


def _wait_for_cameras(requests: Sequence[tuple[str, Future[None]]]) -> None:
    for camera, request in requests:
        try:
            request.result(COMMAND_TIMEOUT_S)
        except TimeoutError:
            raise InputError(
                f"{camera}: did not respond within {COMMAND_TIMEOUT_S:g} s, so {UNCHANGED_MESSAGE}"
            ) from None
