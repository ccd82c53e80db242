"""The bridges as processes, with pymodbus's and asyncua's clients."""

import asyncio
import socket
import threading
from contextlib import ExitStack, closing

import pytest
from asyncua import ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from cryptography.x509.oid import ExtendedKeyUsageOID
from pymodbus.exceptions import ModbusException

from flawline.client import Control
from flawline.core.frames import AlarmSignal
from flawline.inspection.inspector import Inspector
from tests.support.images import make_part_image, write_images
from tests.support.plc import OK, PLC_CLIENTS, UNINSPECTED, ModbusClient, OpcUaClient, run_plc_line
from tests.support.processes import wait_until
from tests.support.recipes import write_threshold_recipe
from tests.support.servers import start_server
from tests.support.timeouts import RELAXED_COMMAND

pytestmark = pytest.mark.slow

HALTED, ERROR, INITIALIZED, CONTINUOUS_EXECUTION = range(1, 5)
ALARM_BITS = {"no_daemon": 0, "blind": 1, "behind": 2, "untaught": 6, "defect_rate": 9}


@pytest.fixture(params=PLC_CLIENTS)
def protocol(request):
    return request.param


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_bridge(stack, tmp_path):
    """Return a function that starts a bridge with extra lines in its config table, and returns its address."""

    def start_process(protocol, extra_config=""):
        config_path = tmp_path / "line.toml"
        config_path.write_text(f'data_dir = "data"\n[{protocol}]\nlisten = "127.0.0.1:*"\n{extra_config}')
        _, address = start_server(stack, protocol, config_path, program=RELAXED_COMMAND)
        return address

    return start_process


def has_alarm(outputs, alarm):
    if isinstance(outputs["Alarms"], str):
        return alarm in outputs["Alarms"].split()
    return bool(outputs["Alarms"] >> ALARM_BITS[alarm] & 1)


def wait_for_outputs(plc, condition):
    """Return the first reading that satisfies `condition`."""
    return wait_until(lambda: condition(outputs := plc.read_outputs()) and outputs)


def wait_until_ready(plc):
    return wait_for_outputs(plc, lambda outputs: outputs["Ready"] and outputs["Verdict"] == OK)


def assert_becomes_not_ready(plc, state, alarm=None):
    outputs = wait_for_outputs(
        plc, lambda outputs: outputs["State"] == state and (not alarm or has_alarm(outputs, alarm))
    )
    assert not outputs["Ready"]
    assert outputs["Verdict"] != OK


def run_command(plc, number, lot, recipe):
    """Request a lot and a recipe, and return whether the command succeeded."""
    assert plc.write_input("NextLot", lot)
    assert plc.write_input("NextRecipe", recipe)
    assert plc.write_input("Command", number)
    return not wait_for_outputs(plc, lambda outputs: outputs["CommandDone"] == number)["CommandFailed"]


def create_client_credentials(directory):
    """Write a certificate to `directory` and its key beside that, and return asyncua's security string."""
    directory.mkdir()
    key_path = directory.with_suffix(".pem")
    certificate_path = directory / "client.der"
    uri = "urn:example.org:FreeOpcUa:opcua-asyncio"
    usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
    asyncio.run(setup_self_signed_certificate(key_path, certificate_path, uri, socket.gethostname(), usages, {}))
    return f"Basic256Sha256,SignAndEncrypt,{certificate_path},{key_path}"


def test_bridge_reports_each_part_from_two_cameras_and_no_ok_after_daemon_is_killed(protocol, tmp_path):
    long_timeouts = "deadline_ms = 20000\nvalid_ms = 20000\n[parts]\nlatest_ms = 2000"
    result = run_plc_line(
        tmp_path, protocol, part_count=40, parts_per_s=100, camera_count=2, extra_config=long_timeouts, lockstep=True
    )
    assert result["right"] == 40
    assert result["missed_triggers"] >= 2
    assert result["rejects"] >= 8
    assert result["verdict_then"] != OK


def test_read_only_bridge_is_ready_only_while_inspection_is_reliable(
    protocol, start_bridge, stack, daemon_harness, tmp_path, monkeypatch
):
    plc = stack.enter_context(closing(PLC_CLIENTS[protocol](start_bridge(protocol))))
    control = Control(daemon_harness.data_dir)
    assert_becomes_not_ready(plc, ERROR, "no_daemon")
    write_threshold_recipe(tmp_path / "recipe")
    write_threshold_recipe(tmp_path / "too-dark", limits={"min_brightness": 200})
    source = write_images(tmp_path / "parts", good=make_part_image(0))
    with daemon_harness.run_in_background(source, loops=0, rate=20) as daemon:
        assert_becomes_not_ready(plc, INITIALIZED, "untaught")
        assert wait_until(lambda: plc.read_outputs()["Verdict"]) == UNINSPECTED
        control.recipe(tmp_path / "recipe")
        first_outputs = wait_until_ready(plc)
        wait_for_outputs(plc, lambda outputs: outputs["Heartbeat"] != first_outputs["Heartbeat"])
        assert not any(plc.write_input(name, 1) for name in ("PartId", "Ack", "AckAlarms", "Command", "NextRecipe"))

        control.pause()
        assert_becomes_not_ready(plc, HALTED)
        control.resume()
        wait_until_ready(plc)

        control.recipe(tmp_path / "too-dark")
        assert_becomes_not_ready(plc, ERROR, "blind")
        control.recipe(tmp_path / "recipe")
        wait_until_ready(plc)

        daemon.pipelines[0].submit_signal(AlarmSignal("camera", True, "lost"))
        assert_becomes_not_ready(plc, ERROR, "blind")
        daemon.pipelines[0].submit_signal(AlarmSignal("camera", False, "reconnected"))
        wait_until_ready(plc)

        unblocked = threading.Event()
        inspect_bands = Inspector.inspect_bands

        def block_inspection_threads(*args):
            if threading.current_thread().name == "inspect":
                unblocked.wait(60)
            return inspect_bands(*args)

        monkeypatch.setattr("flawline.daemon.pipeline.tasks.BATCH_PIXELS", 1)  # as for large frames
        monkeypatch.setattr(Inspector, "inspect_bands", block_inspection_threads)
        assert_becomes_not_ready(plc, ERROR, "behind")
        unblocked.set()
        assert wait_until_ready(plc)["VerdictPartId"] > first_outputs["VerdictPartId"]
    assert_becomes_not_ready(plc, ERROR, "no_daemon")


def test_bridge_changes_lot_and_recipe_and_acknowledges_alarms_when_permitted(
    protocol, start_bridge, stack, daemon_harness, parts_source, tmp_path
):
    recipe_hash = write_threshold_recipe(tmp_path / "recipe", alarms={"max_defects": 3})
    address = start_bridge(
        protocol, 'writes = ["lot", "recipe", "alarms"]\nrecipes = { 7 = "recipe" }\ndeadline_ms = 60000'
    )
    plc = stack.enter_context(closing(PLC_CLIENTS[protocol](address)))
    control = Control(daemon_harness.data_dir)
    with daemon_harness.run_in_background(parts_source, loops=0, rate=20):
        assert not plc.write_input("PartId", 5)
        assert not run_command(plc, 1, lot="Rolle Ä", recipe=8)
        assert control.status().lot is None
        assert run_command(plc, 2, lot="Rolle Ä", recipe=7)
        assert (control.status().lot, control.status().recipe) == ("Rolle Ä", recipe_hash)
        outputs = wait_for_outputs(plc, lambda outputs: has_alarm(outputs, "defect_rate") and outputs["LotMajor"] > 3)
        assert outputs["Lot"] == "Rolle Ä"
        assert outputs["LotLength"] > 1
        assert outputs["State"] == CONTINUOUS_EXECUTION
        assert plc.write_input("AckAlarms", 1)
        wait_until(lambda: control.status().cameras["camera"].notices[0].acknowledged)


def test_modbus_bridge_serves_only_register_reads_to_allowed_host(start_bridge):
    with closing(ModbusClient(start_bridge("modbus", 'allow = ["127.0.0.0/31"]'))) as plc:
        assert plc.read_outputs()["State"] == ERROR
        assert plc.client.read_input_registers(0, count=2).registers == [0, ERROR]
        assert plc.client.read_coils(0).isError()
        assert plc.client.write_register(0, 1).isError()


def test_modbus_bridge_rejects_host_outside_allow_list(start_bridge):
    with closing(ModbusClient(start_bridge("modbus", 'allow = ["127.0.0.2"]'), timeout_s=2)) as plc:
        with pytest.raises((ModbusException, OSError)):
            plc.read_outputs()


def test_opcua_bridge_accepts_only_trusted_certificates(start_bridge, tmp_path):
    trusted_security = create_client_credentials(tmp_path / "trusted")
    untrusted_security = create_client_credentials(tmp_path / "untrusted")
    address = start_bridge("opcua", 'trusted = "trusted"')
    with closing(OpcUaClient(address, f"{trusted_security},{tmp_path}/data/opcua/server.der")) as plc:
        assert plc.read_outputs()["State"] == ERROR
    for security in (untrusted_security, None):
        with pytest.raises(ua.UaError):
            OpcUaClient(address, security)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["modbus", "--listen", "*:5020"], "Modbus has no password"),
        (["opcua", "--listen", "0.0.0.0:4840"], "set `trusted`"),
        (["modbus", "--write", "everything"], "everything"),
        (["modbus", "--write", "recipe"], "`recipes` is empty"),
        (["dashboard", "--listen", "0.0.0.0:8800"], "set `token`"),
    ],
)
def test_server_command_reports_invalid_settings_in_one_line(run_flawline, arguments, message):
    result = run_flawline(*arguments, code=2)
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
