"""The protocol-independent part of a bridge: the outputs that a PLC reads and the inputs that it writes."""

import asyncio
import logging
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flawline.client import Control
from flawline.client.local import HeartbeatMonitor, follow_messages
from flawline.common.errors import InputError
from flawline.common.systemd import READY, SystemdNotifier
from flawline.plc.part_tracker import PartTracker
from flawline.plc.readiness import BRIDGE_STATES, Readiness, compute_readiness
from flawline.plc.settings import BridgeSettings, WritePermission
from flawline.plc.verdict_queue import VerdictQueue
from flawline.protocol.events import AlarmEvent, AnyEvent, GapEvent, PartEvent, Status, Verdict, list_part_cameras
from flawline.protocol.names import normalize_name

ANNOUNCE_TIMEOUT_S = 0.25
HEARTBEAT_TIMEOUT_S = 0.7
"""A daemon counts as down after this long without a heartbeat."""
HALT_DELAY_S = 0.1
"""A pause or a stop is reported this long after the last `ok`, so that the PLC can still read that verdict."""
VERDICT_CODES: Mapping[Verdict | None, int] = {None: 0, "ok": 1, "reject": 2, "uninspected": 3}
PERMISSIONS_BY_INPUT: Mapping[str, set[WritePermission]] = {
    "part_id": {"part"},
    "ack": {"ack"},
    "ack_alarms": {"alarms"},
    "next_lot": {"lot"},
    "next_recipe": {"recipe"},
    "command": {"lot", "recipe"},
}
"""An input is writable if `writes` contains any of its permissions."""

type ServerFactory[S: BridgeSettings] = Callable[[Bridge, S], AbstractAsyncContextManager[str]]
"""Returns a context manager that serves the bridge while it is open, and yields the server's address."""

log = logging.getLogger(__name__)


class Outputs(NamedTuple):
    """The values that a PLC reads. `docs/plc.md` describes each."""

    ready: bool
    state: int
    state_name: str
    heartbeat: int
    alarms: frozenset[str]
    verdict_part_id: str
    verdict: int
    verdict_number: int
    parts_ok: int
    parts_rejected: int
    parts_uninspected: int
    lot: str
    lot_length: int
    lot_minor: int
    lot_major: int
    lot_critical: int
    command_failed: bool
    command_done: int


class Inputs(NamedTuple):
    """The values that a PLC writes. PLCs write cyclically, so each acts only on a change. 0 and "" request nothing."""

    part_id: str = ""
    ack: int = 0
    ack_alarms: int = 0
    next_lot: str = ""
    next_recipe: str = ""
    command: int = 0


class Bridge:
    """Derives `Outputs` from a daemon's messages, and turns `Inputs` into requests to it.

    Its methods must all be called on one event loop. `changed` is set whenever the outputs may have changed.
    """

    def __init__(self, settings: BridgeSettings, data_dir: Path) -> None:
        self.settings = settings
        self.data_dir = data_dir
        self.inputs = Inputs()
        self.changed = asyncio.Event()
        self._heartbeat = HeartbeatMonitor()
        self._part_tracker = PartTracker(settings)
        self._verdict_queue = VerdictQueue(settings)
        self._readiness = Readiness("Error")
        # Two executors, so that a slow changeover cannot delay the announcement of a part.
        self._announce_executor = ThreadPoolExecutor(1)
        self._command_executor = ThreadPoolExecutor(1)
        self._last_command = 0
        self._last_command_failed = False

    def is_writable(self, input_name: str) -> bool:
        """Return whether `settings.writes` lets the PLC write this field of `Inputs`."""
        return bool(PERMISSIONS_BY_INPUT[input_name] & self.settings.writes)

    def handle_message(self, message: Status | AnyEvent) -> None:
        """Update the state with a message from the daemon."""
        match message:
            case Status():
                self._heartbeat.record_status(message)
            case PartEvent() | GapEvent(count=0):
                self._part_tracker.add_event(message, self._list_area_cameras(), time.time())
            case AlarmEvent() if status := self._heartbeat.last_status:
                # The verdicts that an alarm affects arrive before the next heartbeat reports it.
                alarms = status.cameras[message.camera].alarms
                alarms[:] = [alarm for alarm in alarms if alarm != message.kind]
                if message.active:
                    alarms.append(message.kind)
        self._update_state()
        self.changed.set()

    def compute_outputs(self) -> Outputs:
        """Apply all timeouts that are due, and return the current outputs."""
        self._update_state()
        queue = self._verdict_queue
        status = self._heartbeat.last_status
        summaries = [camera.summary for camera in status.cameras.values()] if status else []
        return Outputs(
            ready=self._readiness.is_ready,
            state=BRIDGE_STATES.index(self._readiness.state),
            state_name=self._readiness.state,
            heartbeat=self._heartbeat.heartbeat_count % 65536,
            alarms=self._readiness.alarms,
            verdict_part_id=queue.current.part_id,
            verdict=VERDICT_CODES[queue.current.verdict],
            verdict_number=queue.verdict_number,
            parts_ok=queue.verdict_counts["ok"],
            parts_rejected=queue.verdict_counts["reject"],
            parts_uninspected=queue.verdict_counts["uninspected"],
            lot=(status and status.lot) or "",
            lot_length=int(max((summary.length for summary in summaries), default=0)),
            lot_minor=sum(summary.defects["minor"] for summary in summaries),
            lot_major=sum(summary.defects["major"] for summary in summaries),
            lot_critical=sum(summary.defects["critical"] for summary in summaries),
            command_failed=self._last_command_failed,
            command_done=self._last_command,
        )

    async def write_inputs(self, **values: Any) -> None:
        """Act on each field of `Inputs` that `values` changes.

        With a new `part_id`, it returns once the daemon has received that id, so the PLC may then trigger the cameras.
        """
        previous = self.inputs
        current = self.inputs = previous._replace(**values)
        loop = asyncio.get_running_loop()
        if current.ack != previous.ack:
            self._verdict_queue.acknowledge_verdict(current.ack)
        if current.ack_alarms not in (0, previous.ack_alarms):
            self._command_executor.submit(_try_request, Control(self.data_dir).acknowledge)
        if current.command not in (0, previous.command):
            future = loop.run_in_executor(
                self._command_executor, _try_request, self._request_changeover, current.next_lot, current.next_recipe
            )
            future.add_done_callback(lambda _: self._finish_command(current.command, future.result()))
        self.changed.set()
        if current.part_id not in ("", previous.part_id):
            self._part_tracker.register_part(current.part_id, time.time())
            announce = partial(_try_request, self._announce_part, current.part_id)
            is_daemon_running = self._heartbeat.get_recent_status(HEARTBEAT_TIMEOUT_S) is not None
            if not (is_daemon_running and await loop.run_in_executor(self._announce_executor, announce)):
                self._part_tracker.record_failed_announcement(current.part_id, time.time())

    def _list_area_cameras(self) -> list[str]:
        cameras = status.cameras if (status := self._heartbeat.last_status) else {}
        return list_part_cameras({name: camera.summary.unit for name, camera in cameras.items()})

    def _update_state(self) -> None:
        now_s = time.monotonic()
        queue = self._verdict_queue
        for part_id, verdict in self._part_tracker.pop_completed(self._list_area_cameras(), time.time()):
            queue.add_verdict(part_id, verdict, now_s)
        status = self._heartbeat.get_recent_status(HEARTBEAT_TIMEOUT_S)
        readiness = compute_readiness(status, self.settings.deadline_ms, queue.is_overrun)
        is_halting = readiness.state == "Halted" and self._readiness.is_ready
        if not (is_halting and now_s - queue.last_ok_s < HALT_DELAY_S):
            if readiness.state != self._readiness.state:
                level = logging.INFO if readiness.is_ready else logging.WARNING
                log.log(level, "%s", ", ".join([readiness.state, *sorted(readiness.alarms)]))
            self._readiness = readiness
        queue.update_current(self._readiness.is_ready, now_s)

    def _announce_part(self, part_id: str) -> None:
        if normalize_name(part_id) != part_id:
            raise InputError(f"part id {part_id!r}: has leading, trailing or repeated spaces; remove them")
        Control(self.data_dir, ANNOUNCE_TIMEOUT_S).part(part_id)

    def _request_changeover(self, lot_name: str, recipe_key: str) -> None:
        if recipe_key and recipe_key not in self.settings.recipes:
            raise InputError(
                f"recipe {recipe_key!r}: expected a key of `recipes` ({', '.join(self.settings.recipes)}); "
                "add it to the config"
            )
        control = Control(self.data_dir)
        lot = normalize_name(lot_name) if lot_name else control.status().lot
        control.lot(lot, self.settings.recipes.get(recipe_key))

    def _finish_command(self, command: int, succeeded: bool) -> None:
        self._last_command = command
        self._last_command_failed = not succeeded
        self.changed.set()


def _try_request(send_request: Callable[..., object], *arguments: str) -> bool:
    """Call `send_request` and return whether it succeeded. An `InputError` is logged."""
    try:
        send_request(*arguments)
    except InputError as error:
        log.warning("%s", error)
        return False
    return True


def run_bridge[S: BridgeSettings](open_server: ServerFactory[S], settings: S, data_dir: Path) -> None:
    """Serve the daemon of `data_dir` with `open_server` until SIGTERM or SIGINT."""
    asyncio.run(_serve_until_signal(open_server, settings, data_dir))


async def _serve_until_signal[S: BridgeSettings](open_server: ServerFactory[S], settings: S, data_dir: Path) -> None:
    bridge = Bridge(settings, data_dir)
    stop_event = threading.Event()
    notifier = SystemdNotifier()
    loop = asyncio.get_running_loop()

    def forward_messages() -> None:
        for message in follow_messages(data_dir, ("status", "part", "gap", "alarm"), stop_event):
            loop.call_soon_threadsafe(bridge.handle_message, message)

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stop_event.set)
    async with open_server(bridge, settings) as address:
        permissions = ", ".join(sorted(settings.writes)) or "nothing"
        log.info("serving %s on %s; the PLC may write %s", data_dir, address, permissions)
        notifier.send_message(READY)
        subscriber = loop.run_in_executor(None, forward_messages)
        while not subscriber.done():
            notifier.feed_watchdog(time.monotonic())
            notifier.set_status(bridge.compute_outputs().state_name)
            await asyncio.wait([subscriber], timeout=0.1)
        subscriber.result()
