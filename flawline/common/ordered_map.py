"""A multi-threaded `map` over a blocking stream, with results in input order."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence


class _Termination:
    """The exception that ends the results: `EOFError` after the last item, or whatever a worker raised."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


type _Slot[Result] = list[Result | _Termination]
"""Empty until the item's result is available."""


class OrderedMap[Item, Result]:
    """Applies `function` to batches of consecutive `items` on worker threads, which fetch the items themselves.

    Unlike with `Executor.map`, the consumer never blocks on `items` and can poll for results.
    Workers pause while the results that it has not taken weigh `backlog` or more.

    A long item is a batch of its own, and runs in parallel with others. Short items accumulate in a batch that a worker
    runs once it is full. `take_results` runs a batch that is not full, so no item waits for later ones.
    """

    def __init__(
        self,
        function: Callable[[Sequence[Item]], Sequence[Result]],
        items: Iterable[Item],
        threads: int,
        backlog: int,
        result_ready: threading.Event | None = None,
        get_batch_fraction: Callable[[Item], float] = lambda item: math.inf,
        get_weight: Callable[[Result], int] = lambda result: 1,
    ) -> None:
        """Start `threads` workers.

        `result_ready` is set whenever `take_results` has work, so that one consumer can wait on several maps.
        `get_batch_fraction` returns the fraction of a batch that an item fills. An item above 1 is long.
        """
        self._function = function
        self._items = iter(items)
        self._backlog = backlog
        self._get_batch_fraction = get_batch_fraction
        self._get_weight = get_weight
        self._pending_weight = 0
        self._weight_lock = threading.Lock()
        self._slots: deque[_Slot[Result]] = deque()
        self._fetch_lock = threading.Lock()
        self._short_tasks: deque[tuple[_Slot[Result], Item]] = deque()
        self._batch_fraction = 0.0
        self._batch_lock = threading.Lock()
        """Batches of short items run one at a time, because passing the GIL between them would take longer."""
        self._result_ready = result_ready or threading.Event()
        self._slot_freed = threading.Event()
        self._is_closed = False
        self._threads = [threading.Thread(target=self._run_worker, name="inspect", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    @property
    def depth(self) -> int:
        """The number of items in progress plus the number of results not yet taken."""
        return len(self._slots)

    def take_results(self) -> list[Result]:
        """Return the available results without waiting for a worker. Raise `EOFError` at the end, or any exception."""
        if self._short_tasks:
            self._run_short_tasks(blocking=False)
        results: list[Result] = []
        while self._slots and self._slots[0]:
            (result,) = self._slots[0]
            if isinstance(result, _Termination):
                if results:
                    break
                raise result.error
            results.append(result)
            self._slots.popleft()
        self._add_weight(-sum(map(self._get_weight, results)))
        self._slot_freed.set()
        return results

    def __iter__(self) -> Iterator[Result]:
        """Yield every result, blocking for each, and then close the map."""
        try:
            while True:
                self._result_ready.clear()
                if not (results := self.take_results()):
                    self._result_ready.wait()
                yield from results
        except EOFError:
            return
        finally:
            self.close()

    def close(self) -> None:
        """Stop the workers and wait for the items in progress, so `items` must not block indefinitely."""
        self._is_closed = True
        self._slot_freed.set()
        for thread in self._threads:
            thread.join()

    def _run_worker(self) -> None:
        while not self._is_closed:
            with self._fetch_lock:
                while (task := self._fetch_task()) and (fraction := self._get_batch_fraction(task[1])) <= 1:
                    self._add_short_task(task, fraction)
                if self._short_tasks:
                    self._run_short_tasks()  # a long item may wait for its predecessors
            if task:
                self._run_tasks([task])

    def _fetch_task(self) -> tuple[_Slot[Result], Item] | None:
        """Return the slot for the next item's result and the item, or None at the end."""
        while self._pending_weight >= self._backlog and not self._is_closed:
            self._slot_freed.wait()
            self._slot_freed.clear()
        if self._is_closed:
            return None
        slot: _Slot[Result] = []
        self._slots.append(slot)
        try:
            return slot, next(self._items)
        except BaseException as error:
            self._terminate_results(slot, EOFError() if isinstance(error, StopIteration) else error)
            return None

    def _add_short_task(self, task: tuple[_Slot[Result], Item], fraction: float) -> None:
        self._batch_fraction = fraction + (self._batch_fraction if self._short_tasks else 0)
        self._short_tasks.append(task)
        if self._batch_fraction >= 1:
            self._run_short_tasks()
        else:
            self._notify_consumer()

    def _run_short_tasks(self, blocking: bool = True) -> None:
        if not self._batch_lock.acquire(blocking):
            return
        try:
            if tasks := [self._short_tasks.popleft() for _ in range(len(self._short_tasks))]:
                self._run_tasks(tasks)
        finally:
            self._batch_lock.release()

    def _run_tasks(self, tasks: Sequence[tuple[_Slot[Result], Item]]) -> None:
        slots, items = zip(*tasks, strict=True)
        try:
            results = self._function(items)
            self._add_weight(sum(map(self._get_weight, results)))
        except BaseException as error:
            self._terminate_results(slots[0], error)
            return
        for slot, result in zip(slots, results, strict=True):
            slot.append(result)
        self._notify_consumer()

    def _add_weight(self, weight: int) -> None:
        with self._weight_lock:
            self._pending_weight += weight

    def _terminate_results(self, slot: _Slot[Result], error: BaseException) -> None:
        slot.append(_Termination(error))
        self._is_closed = True
        self._notify_consumer()

    def _notify_consumer(self) -> None:
        if not self._result_ready.is_set():
            self._result_ready.set()
