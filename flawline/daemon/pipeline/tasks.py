"""Runs a camera's tasks: a large band alone, and consecutive small bands in one batch."""

import math
from collections.abc import Sequence
from itertools import groupby

import msgspec

from flawline.daemon.pipeline.router import PipelineTask
from flawline.inspection.bands import Band
from flawline.inspection.result import InspectionResult
from flawline.inspection.stopwatch import Stopwatch

TASK_WEIGHT = 64
SHORT_TASK_WEIGHT = 8
BATCH_PIXELS = 100_000
"""Without a CNN, a band of up to this size takes less time than handing the GIL to another thread would."""
MAX_BATCH_SIZE = 32


class CompletedTask(msgspec.Struct, frozen=True):
    """A task that has been run. `result` is None unless its payload is a band."""

    task: PipelineTask
    result: InspectionResult | None = None
    stopwatch: Stopwatch | None = None
    """The durations of a whole batch of bands, with the first of them."""
    is_short: bool = True

    @property
    def weight(self) -> int:
        """Its part of the backlog that waits for the journal."""
        return (SHORT_TASK_WEIGHT if self.is_short else TASK_WEIGHT) + (len(self.result.defects) if self.result else 0)


def compute_batch_fraction(task: PipelineTask) -> float:
    """Return the fraction of a batch that `task` fills. It is above 1 for a band that is worth a thread of its own."""
    if not isinstance(task.payload, Band):
        return 1
    if task.inspector.uses_neural_network:
        return math.inf
    return max(task.payload.image.size / BATCH_PIXELS, 1 / MAX_BATCH_SIZE)


def run_tasks(tasks: Sequence[PipelineTask]) -> list[CompletedTask]:
    """Inspect the bands among the consecutive `tasks`, and return all tasks as completed."""
    completed_tasks: list[CompletedTask] = []
    for inspector, group in groupby(tasks, lambda task: task.inspector if isinstance(task.payload, Band) else None):
        if not inspector:
            completed_tasks += map(CompletedTask, group)
            continue
        band_tasks = list(group)
        stopwatch = Stopwatch()
        bands = [task.payload for task in band_tasks if isinstance(task.payload, Band)]
        is_short = compute_batch_fraction(band_tasks[0]) <= 1
        completed_tasks += [
            CompletedTask(band_tasks[index], result, None if index else stopwatch, is_short)
            for index, result in enumerate(inspector.inspect_bands(bands, stopwatch))
        ]
    return completed_tasks
