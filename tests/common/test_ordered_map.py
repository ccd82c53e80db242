"""`OrderedMap`."""

import itertools
import threading
import time
from contextlib import closing

import pytest

from flawline.common.ordered_map import OrderedMap
from tests.support.processes import wait_until


def divide_six(divisors):
    return [6 // divisor for divisor in divisors]


def test_ordered_map_raises_worker_exception_in_input_order():
    results = iter(OrderedMap(divide_six, [1, 2, 3, 0, 6], threads=3, backlog=2))
    assert [next(results) for _ in range(3)] == [6, 3, 2]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(("weight", "expected_count"), [(1, 12), (5, 3), (100, 1)])
def test_ordered_map_pauses_when_pending_results_reach_the_backlog_weight(weight, expected_count):
    ordered_map = OrderedMap(list, itertools.count(), threads=1, backlog=12, get_weight=lambda _: weight)
    wait_until(lambda: ordered_map.depth >= expected_count)
    time.sleep(0.02)  # a worker that failed to pause would fetch more items
    ordered_map.close()
    assert ordered_map.take_results() == list(range(expected_count))


def test_ordered_map_runs_short_items_in_batches_that_end_before_a_long_item():
    batches = []

    def record_batch(items):
        batches.append(list(items))
        return items

    fractions = [0.5, 0.5, 0.25, 0.25, 2, 0.25]
    with closing(OrderedMap(record_batch, fractions, threads=1, backlog=99, get_batch_fraction=float)) as ordered_map:
        wait_until(lambda: len(batches) == 4)
        assert list(ordered_map) == fractions
    assert batches == [[0.5, 0.5], [0.25, 0.25], [2], [0.25]]


@pytest.mark.parametrize("divisor", [3, 0])
def test_ordered_map_completes_short_item_while_the_source_blocks(divisor):
    unblocked = threading.Event()

    def iter_items():
        yield divisor
        unblocked.wait(60)

    result_ready = threading.Event()
    with closing(OrderedMap(divide_six, iter_items(), 2, 99, result_ready, lambda _: 0.1)) as ordered_map:
        assert result_ready.wait(30)
        try:
            if divisor:
                assert ordered_map.take_results() == [2]
            else:
                with pytest.raises(ZeroDivisionError):
                    ordered_map.take_results()
        finally:
            unblocked.set()
