"""Modbus and OPC UA clients written from docs/plc.md, and a simulated line that a PLC drives through them."""

import json
import logging
import random
import struct
import threading
import time
from contextlib import ExitStack, closing
from datetime import datetime
from typing import NamedTuple

import cv2
import numpy as np
from asyncua import sync, ua
from pymodbus.client import ModbusTcpClient

from flawline.client import Control
from flawline.common.clock import sleep_until
from flawline.inspection.loading import load_recipe
from flawline.journal.reader import JournalReader
from tests.support.images import make_texture, write_images
from tests.support.processes import FLAWLINE_COMMAND, wait_until
from tests.support.servers import start_server
from tests.support.timeouts import RELAXED_COMMAND

OK, REJECT, UNINSPECTED = range(1, 4)
OUTPUT_NAMES = """
    Ready State Heartbeat Alarms VerdictNumber Verdict VerdictPartId PartsOk PartsRejected PartsUninspected
    LotLength LotMinor LotMajor LotCritical CommandDone CommandFailed Lot
""".split()  # noqa: SIM905 - one name per line would hide the register order
INPUT_REGISTERS = {
    "PartId": (100, ">I"),
    "Ack": (102, ">H"),
    "AckAlarms": (103, ">H"),
    "NextRecipe": (104, ">H"),
    "Command": (105, ">H"),
    "NextLot": (106, "64s"),
}
CLIENT_TIMEOUT_S = 60
POLL_INTERVAL_S = 0.01
WAIT_INTERVAL_S = 0.002
MISSED_TRIGGER_FRACTION = 0.05
MIN_PART_SPACING = 0.5
"""The shortest time from a part's last trigger to the next part, as a fraction of the usual interval."""
DEFECTIVE_FRACTION = 0.4
IMAGES_PER_CAMERA = 23


class ModbusClient:
    def __init__(self, address, timeout_s=CLIENT_TIMEOUT_S):
        host, port = address.split(":")
        self.client = ModbusTcpClient(host, port=int(port), retries=0, timeout=timeout_s)

    def read_outputs(self):
        """Return the outputs by name."""
        content = struct.pack(">64H", *self.client.read_holding_registers(0, count=64).registers)
        outputs = dict(zip(OUTPUT_NAMES, struct.unpack(">6H8I2H16x64s", content), strict=True))
        return outputs | {"Lot": outputs["Lot"].rstrip(b"\0").decode()}

    def write_input(self, name, value):
        """Write an input, and return whether the server accepted it."""
        address, layout = INPUT_REGISTERS[name]
        content = struct.pack(layout, value.encode() if isinstance(value, str) else value)
        registers = list(struct.unpack(f">{len(content) // 2}H", content))
        return not self.client.write_registers(address, registers).isError()

    def close(self):
        self.client.close()


class OpcUaClient:
    def __init__(self, address, security=None):
        logging.getLogger("asyncua").setLevel(logging.ERROR)
        self.client = sync.Client(address, timeout=CLIENT_TIMEOUT_S)
        try:
            if security:
                self.client.set_security_string(security)
            self.client.connect()
        except Exception:
            self.client.tloop.stop()
            raise
        self._output_nodes = [self._get_node(name) for name in OUTPUT_NAMES]

    def read_outputs(self):
        """Return the outputs by name. `VerdictPartId` is converted to an integer, as in Modbus."""
        outputs = dict(zip(OUTPUT_NAMES, self.client.read_values(self._output_nodes), strict=True))
        return outputs | {"VerdictPartId": int(outputs["VerdictPartId"] or 0)}

    def write_input(self, name, value):
        """Write an input, and return whether the server accepted it."""
        try:
            if name in ("PartId", "NextLot", "NextRecipe"):
                self._get_node(name).write_value(str(value), ua.VariantType.String)
            else:
                self._get_node(name).write_value(value, ua.VariantType.UInt16)
        except ua.UaStatusCodeError:
            return False
        return True

    def close(self):
        self.client.disconnect()

    def _get_node(self, name):
        return self.client.get_node(ua.NodeId(name, 2))


PLC_CLIENTS = {"modbus": ModbusClient, "opcua": OpcUaClient}


class VerdictReading(NamedTuple):
    part_id: int | None
    verdict: int
    time_s: float


class EmulatedCamera:
    """The images that pylon's emulator loops over for one camera, and the number of frames triggered so far."""

    def __init__(self, directory, defective_fraction, rng):
        self.name = directory.name
        self.frame_count = 0
        self._is_defective = [rng.random() < defective_fraction for _ in range(IMAGES_PER_CAMERA)]
        for index, is_defective in enumerate(self._is_defective):
            image = make_texture(480, 640, seed=index)
            if is_defective:
                cv2.circle(image, (100 + 20 * index, 200), 8, 255, -1)
            write_images(directory, **{f"{index:02}": cv2.blur(image, (4, 4))})

    def trigger_frame(self, control):
        """Trigger one frame, and return its expected verdict."""
        control.trigger(self.name)
        is_defective = self._is_defective[self.frame_count % IMAGES_PER_CAMERA]
        self.frame_count += 1
        return REJECT if is_defective else OK


def run_plc_line(directory, protocol, part_count, parts_per_s, camera_count=1, extra_config="", lockstep=False):
    """Send parts through a daemon and a bridge, kill the daemon, and return statistics on what the PLC read.

    One client writes each part's id and triggers the cameras, missing some triggers. Another polls and acknowledges.
    With `lockstep` each part waits for the previous verdict and the product's timeouts are relaxed, so that the
    machine's load cannot change the result.
    """
    rng = random.Random(1)
    cameras = [
        EmulatedCamera(directory / str(index), DEFECTIVE_FRACTION / camera_count, rng) for index in range(camera_count)
    ]
    config_path = _write_config(directory, protocol, cameras, extra_config)
    control = Control(directory / "data")
    readings = []
    expected = []
    daemon_killed = threading.Event()
    program = RELAXED_COMMAND if lockstep else FLAWLINE_COMMAND
    with ExitStack() as stack:
        _, address = start_server(stack, protocol, config_path, program=program)
        daemon, _ = start_server(stack, "run", config_path, program=program)
        driver = stack.enter_context(closing(PLC_CLIENTS[protocol](address)))
        poller = stack.enter_context(closing(PLC_CLIENTS[protocol](address)))
        wait_until(lambda: driver.read_outputs()["Ready"], interval_s=WAIT_INTERVAL_S)
        poll_thread = threading.Thread(target=_poll_verdicts, args=(poller, readings, daemon_killed), daemon=True)
        poll_thread.start()
        next_part_s = time.monotonic()
        for index in range(part_count):
            sleep_until(next_part_s)
            part_id = 70_000 + 7 * index
            driver.write_input("PartId", part_id)
            verdicts = [
                UNINSPECTED if rng.random() < MISSED_TRIGGER_FRACTION / camera_count else camera.trigger_frame(control)
                for camera in cameras
            ]
            # After a stall, parts do not follow each other faster than a camera delivers their frames.
            next_part_s = max(next_part_s + 1 / parts_per_s, time.monotonic() + MIN_PART_SPACING / parts_per_s)
            expected.append((part_id, REJECT if REJECT in verdicts else max(verdicts)))
            if lockstep:
                wait_until(lambda: len(readings) == len(expected), interval_s=WAIT_INTERVAL_S)
        wait_until(lambda: len(readings) >= part_count, interval_s=WAIT_INTERVAL_S)
        daemon_killed.set()
        kill_time_s = time.time()
        daemon.kill()
        poll_thread.join(60)
    final_reading = readings.pop()
    is_correct = [pair == (reading.part_id, reading.verdict) for pair, reading in zip(expected, readings, strict=True)]
    return {
        "right": sum(is_correct),
        "wrongly_ok": sum(reading.verdict == OK and not is_correct[index] for index, reading in enumerate(readings)),
        "missed_triggers": sum(part_count - camera.frame_count for camera in cameras),
        "rejects": sum(verdict == REJECT for _, verdict in expected),
        "ms_p50_p99_max": np.percentile(_compute_latencies_ms(directory, readings), [50, 99, 100]).round(1).tolist(),
        "not_ready_after_s": round(final_reading.time_s - kill_time_s, 2),
        "verdict_then": final_reading.verdict,
    }


def _write_config(directory, protocol, cameras, extra_config):
    load_recipe("starter").replace_settings(product="parts").save(directory / "recipe")
    config = 'recipe = "recipe"\ndata_dir = "data"\npublish = "tcp://127.0.0.1:*"\nallow_identical_frames = true\n'
    config += f'[{protocol}]\nlisten = "127.0.0.1:*"\nwrites = ["part", "ack"]\n{extra_config}\n'
    for camera in cameras:
        config += f'[cameras.{camera.name}]\nsource = "pylon-emulator:{camera.name}"\ndevice.trigger = "software"\n'
    path = directory / "line.toml"
    path.write_text(config)
    return path


def _poll_verdicts(client, readings, daemon_killed):
    """Append and acknowledge each verdict. Last, append the first reading after the kill that is not ready."""
    last_number = 0
    next_poll_s = time.monotonic()
    while (outputs := client.read_outputs())["Ready"] or not daemon_killed.is_set():
        if outputs["VerdictNumber"] != last_number:
            readings.append(VerdictReading(outputs["VerdictPartId"], outputs["Verdict"], time.time()))
            last_number = outputs["VerdictNumber"]
            client.write_input("Ack", last_number)
        next_poll_s = max(next_poll_s + POLL_INTERVAL_S, time.monotonic())
        sleep_until(next_poll_s)
    readings.append(VerdictReading(None, outputs["Verdict"], time.time()))


def _compute_latencies_ms(directory, readings):
    """Return, for each inspected part, the time from its last frame's arrival to the PLC's reading."""
    with closing(JournalReader(directory / "data")) as journal:
        arrivals_s = {
            int(event["part_id"]): datetime.fromisoformat(event["time"]).timestamp()
            for event in map(json.loads, journal.iter_events())
            if event["type"] == "part" and event["part_id"]
        }
    return [
        1000 * (reading.time_s - arrivals_s[reading.part_id]) for reading in readings if reading.verdict != UNINSPECTED
    ]
