"""Receiving every journalled event once and in order, despite stalls, late starts and restarts of either side."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import zmq

from flawline.client.keys import ClientKeys
from flawline.client.transport import create_client_socket, send_request
from flawline.common.errors import InputError
from flawline.protocol.events import EVENT_TYPES, AnyEvent, MessageHeader, Status
from flawline.protocol.requests import DEFAULT_ENDPOINT, CropRequest, EventsRequest, QueryRequest

QUERY_TIMEOUT_S = 2.0
QUERY_RETRY_INTERVAL_S = 0.2
POLL_INTERVAL_S = 0.25
MAX_HANDSHAKE_FAILURES = 20
HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

_decode_header = msgspec.json.Decoder(MessageHeader).decode
_decode_status = msgspec.json.Decoder(Status).decode
_decode_event = msgspec.json.Decoder(AnyEvent).decode


class Position(NamedTuple):
    """The sequence number of the next event to read, and the id of its journal."""

    seq: int
    journal: str | None = None


class PositionError(InputError):
    """The position was pruned or belongs to another journal, so events would be missed."""


class Subscriber:
    """An iterable of a daemon's events, from `start` on. Without `start`, it begins with the next new event.

    It waits for a daemon that is not running, and raises `TimeoutError` after `timeout_s` without a heartbeat. `keys`
    is this client's directory of CURVE keys. If the daemon rejects the client, it raises `PermissionError`.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINT,
        start: int | Position | None = None,
        timeout_s: float | None = None,
        keys: str | Path | None = None,
    ) -> None:
        position = Position(start) if isinstance(start, int) else start
        self._next_seq: int | None = position.seq if position else None
        self._journal_id: str | None = position.journal if position else None
        if self._next_seq is not None and self._next_seq < 1:
            raise ValueError(f"start is {self._next_seq}, but sequence numbers start at 1")
        self.status: Status | None = None
        """The latest heartbeat."""
        self._endpoint = endpoint
        self._timeout_s = timeout_s
        self._next_query_time_s = 0.0
        self._keys = ClientKeys(keys) if keys else None
        self._socket = create_client_socket(zmq.SUB, endpoint, self._keys)
        self._handshake_monitor = self._socket.get_monitor_socket(HANDSHAKE_EVENTS)
        self._handshake_failure_count = 0
        self._socket.reconnect_ivl = 20
        self._socket.tcp_keepalive = 1  # a host that loses power does not close its connections
        self._socket.tcp_keepalive_idle = 5
        poll_interval_s = POLL_INTERVAL_S if timeout_s is None else min(POLL_INTERVAL_S, timeout_s)
        self._socket.rcvtimeo = round(1000 * poll_interval_s)
        self._socket.subscribe(b"")
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError:
            self.close()
            raise InputError(f"{endpoint}: not an endpoint; write it like {DEFAULT_ENDPOINT} or ipc://PATH") from None

    @property
    def position(self) -> Position | None:
        """The position after the last event that was yielded. Store it, and pass it as `start` to resume."""
        return None if self._next_seq is None else Position(seq=self._next_seq, journal=self._journal_id)

    def __iter__(self) -> Iterator[AnyEvent]:
        """Yield the events, skipping topics that only a newer daemon has."""
        return (_decode_event(body) for topic, body in self.iter_raw_events() if topic in EVENT_TYPES)

    def iter_raw_events(self, before_waiting: Callable[[], None] = lambda: None) -> Iterator[tuple[str, bytes]]:
        """Yield each event's topic and JSON. `before_waiting` is called before blocking, for example to flush."""
        while True:
            body = self._receive_message(before_waiting)
            header = _decode_header(body)
            if header.type == "status":
                self._handle_status(_decode_status(body))
                yield from self._fetch_missed_events(header.seq)
            elif self.status:  # a daemon starts every connection with a status
                if header.seq != self._next_seq:
                    yield from self._fetch_missed_events(header.seq - 1)
                if header.seq == self._next_seq:
                    self._next_seq += 1
                    yield header.type, body

    def crop(self, seq: int) -> bytes:
        """Return the crop of the defect `seq`, as PNG."""
        while not self.status:
            body = self._receive_message()
            if _decode_header(body).type == "status":
                self._handle_status(_decode_status(body))
        return self._send_query(self.status, CropRequest(seq=seq))

    def close(self) -> None:
        """Close the sockets."""
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._handshake_monitor.close(0)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive_message(self, before_waiting: Callable[[], None] = lambda: None) -> bytes:
        """Return the JSON of the next message, and discard its topic frame."""
        try:
            self._socket.recv(zmq.NOBLOCK)
            return self._socket.recv()
        except zmq.Again:
            before_waiting()
        started_s = time.monotonic()
        while True:
            try:
                self._socket.recv()
                return self._socket.recv()
            except zmq.Again:
                self._check_handshakes()
            if self._timeout_s is not None and time.monotonic() - started_s >= self._timeout_s:
                raise TimeoutError(f"{self._endpoint}: silent for {self._timeout_s:g} s; check the daemon")

    def _check_handshakes(self) -> None:
        """Raise `PermissionError` if the daemon rejects this client, which would otherwise look like an outage."""
        while self._handshake_monitor.poll(0):
            from zmq.utils.monitor import recv_monitor_message  # imports asyncio, which is slow

            event = recv_monitor_message(self._handshake_monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._handshake_failure_count = 0
                continue
            self._handshake_failure_count += 1
            # A daemon that exits during a handshake also causes a failure without detail.
            is_ambiguous = event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            if is_ambiguous and self._handshake_failure_count < MAX_HANDSHAKE_FAILURES:
                continue
            self.close()
            if self._keys:
                raise PermissionError(
                    f"{self._endpoint}: refuses these keys; check that they are this daemon's, and that it has keys"
                )
            raise PermissionError(f"{self._endpoint}: refuses this client; it may need CURVE keys")

    def _send_query(self, status: Status, request: QueryRequest) -> bytes:
        endpoint = status.endpoints["query"]
        # A daemon that binds a wildcard address does not know which host name reaches it.
        if endpoint.startswith(("tcp://0.0.0.0:", "tcp://[::]:")) and self._endpoint.startswith("tcp://"):
            scheme_and_host = self._endpoint.rpartition(":")[0]
            port = endpoint.rpartition(":")[2]
            endpoint = f"{scheme_and_host}:{port}"
        return send_request(endpoint, request, QUERY_TIMEOUT_S, self._keys)

    def _handle_status(self, status: Status) -> None:
        if self._journal_id not in (None, status.journal):
            raise PositionError(
                f"{self._endpoint}: serves journal {status.journal}, not {self._journal_id}; start from a new position"
            )
        # Only the first status of a run is checked: a later one may be older than the events fetched since.
        is_new_run = not self.status or self.status.run != status.run
        if is_new_run and (self._next_seq or 0) > status.seq + 1:
            raise PositionError(
                f"seq {self._next_seq}: this journal ends at {status.seq}, so the position is from another journal; "
                "start from a new position"
            )
        self.status = status
        self._journal_id = status.journal
        self._next_seq = self._next_seq or status.seq + 1

    def _fetch_missed_events(self, last_seq: int) -> Iterator[tuple[str, bytes]]:
        """Yield events from the query socket until the position is past `last_seq`."""
        while (
            self.status
            and self._next_seq
            and self._next_seq <= last_seq
            and time.monotonic() >= self._next_query_time_s
        ):
            try:
                page = self._send_query(self.status, EventsRequest(start=self._next_seq, journal=self._journal_id))
            except TimeoutError:
                # The daemon is down. Drain the messages that it left queued, and retry on a later heartbeat.
                self._next_query_time_s = time.monotonic() + QUERY_RETRY_INTERVAL_S
                return
            except InputError as error:
                raise PositionError(str(error)) from None
            for body in page.split(b"\n") if page else ():
                self._next_seq += 1
                yield _decode_header(body).type, body
