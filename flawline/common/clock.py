"""Relating the clocks to each other, and measuring time between two runs even if the wall clock was set."""

import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
OFFSET_SAMPLE_COUNT = 3


class ClockReading(msgspec.Struct, frozen=True):
    """One instant on the wall clock and on the boot clock, which cannot be set. The field names are stored keys."""

    unix_s: float
    boot_id: str = ""
    """Identifies the boot from which `boot_s` counts. It is empty if that is unknown."""
    boot_s: float = 0.0


class ElapsedTime(NamedTuple):
    """A duration. Unless `is_reliable`, the true one is longer by an unknown amount."""

    seconds: float
    is_reliable: bool


def read_clocks() -> ClockReading:
    """Return the current instant."""
    return ClockReading(time.time(), _read_boot_id(), time.clock_gettime(time.CLOCK_BOOTTIME))


def measure_unix_offset_s() -> float:
    """Return the Unix time minus the monotonic time.

    A thread switch between the two readings makes their difference too small, so this takes the largest of several.
    """
    return max(time.time() - time.monotonic() for _ in range(OFFSET_SAMPLE_COUNT))


def compute_elapsed_time(start: ClockReading, end: ClockReading) -> ElapsedTime:
    """Return the time from `start` to `end`: on the boot clock within one boot, and otherwise on the wall clock.

    The wall clock was set back if it shows less than 0, or less than the uptime after a reboot.
    """
    has_boot_ids = bool(start.boot_id and end.boot_id)
    if has_boot_ids and start.boot_id == end.boot_id:
        seconds, min_seconds = end.boot_s - start.boot_s, 0.0
    else:
        seconds, min_seconds = end.unix_s - start.unix_s, end.boot_s if has_boot_ids else 0.0
    return ElapsedTime(seconds=max(seconds, 0.0), is_reliable=seconds >= min_seconds)


@cache
def _read_boot_id() -> str:
    try:
        return BOOT_ID_PATH.read_text().strip()
    except OSError:
        return ""


def sleep_until(deadline_s: float) -> None:
    """Sleep until `time.monotonic` reaches `deadline_s`."""
    time.sleep(max(0.0, deadline_s - time.monotonic()))
