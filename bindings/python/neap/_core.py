"""A node of the library, and the threads that pass its events to whoever waits for them.

The library's progress thread polls, so a busy interpreter does not look dead to its peers. Nothing
here refers to the public objects, so the threads do not keep those from being collected. Threads
share only containers whose single operations are atomic.
"""

import atexit
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_char_p, c_uint16
from typing import Any

from . import _abi
from ._abi import check, explained, lib
from ._errors import Error, NotDeliveredError, OutcomeUnknownError, ServerError, Status
from ._memory import Kept, Pointer
from ._waiting import Steps, Waiter

_NO_ROOM = (Status.FLOW_FULL, Status.PEER_FULL, Status.BUDGET_FULL, Status.NO_MEMORY)
_SLICE_NS = 50_000_000

_open: set["Core"] = set()


class Core:
    def __init__(self, path: bytes | None, settings: list[bytes]) -> None:
        self._gone = Status.CLOSED
        self._inboxes: list[Inbox] = []
        self._node: Pointer | None = Pointer(lib.neap_node_destroy)
        profile = Pointer(lib.neap_profile_free)
        texts = (c_char_p * len(settings))(*settings)
        explained(lib.neap_profile_load, path, texts, len(settings), byref(profile))
        explained(lib.neap_node_open, profile, None, byref(self._node))
        peer_port = self._bind(0, 0, 1)
        check(lib.neap_node_start_thread(self._node, peer_port))
        _open.add(self)
        self.peers = self._watch(peer_port, None)

    def invoke(self, function: Any, *arguments: object) -> int:
        """Calls a function of the node's that returns a status."""
        # The pointer is in no variable, where a traceback would keep the node from being freed.
        status: int = function(self._node, *arguments)
        return self._gone if status == Status.INVALID_ARGUMENT and not self._node else status

    def explained(self, function: Any, *arguments: object) -> None:
        """The same for one that ends with `why`. Raises if it fails."""
        try:
            explained(self.invoke, function, *arguments)
        except Error:
            if self._node:
                raise
        else:
            return
        check(self._gone)

    def addresses(self) -> list[str]:
        found = (lib.neap_node_address(self._node, index) for index in itertools.count())
        return [address.decode() for address in itertools.takewhile(bool, found)]

    def bind(self, port: int, flags: int, max_message_size: int) -> "Inbox":
        wanted = {0: _abi.EVENT_MESSAGE, _abi.PORT_SERVES: _abi.EVENT_REQUEST}.get(flags)
        return self._watch(self._bind(port, flags, max_message_size), wanted)

    def _bind(self, port: int, flags: int, max_message_size: int) -> int:
        number = c_uint16(_abi.unsigned("the port", port, 16))
        size = _abi.unsigned("the largest size", max_message_size, 64)
        options = _abi.PortOptions(flags=flags, max_message_size=size)
        self.explained(lib.neap_port_bind, byref(number), byref(options))
        return number.value

    def _watch(self, number: int, wanted: int | None) -> "Inbox":
        inbox = Inbox(self, number, wanted)
        self._inboxes.append(inbox)
        return inbox

    def close(self, timeout_ns: int) -> None:
        try:
            lib.neap_node_close(self._node, timeout_ns)
            # Port 0 has no events, and so waits for the end. Signals are handled between slices.
            unused = Pointer(lib.neap_message_release)
            while self.invoke(lib.neap_receive, 0, _SLICE_NS, byref(unused)) == Status.NO_EVENT:
                pass
            for inbox in self._inboxes:
                if inbox.reader is not threading.current_thread():
                    inbox.reader.join()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Ends the node without waiting. The last thread to leave the library frees it."""
        lib.neap_node_close(self._node, 0)
        self._node = None
        _open.discard(self)

    def disown(self) -> None:
        """Closes a child's copies of the sockets, which would keep the parent's addresses taken."""
        self._gone = Status.FORKED
        if self._node is not None:
            self._node.__del__()  # The threads that refer to it do not exist here.
        for inbox in self._inboxes:
            inbox.ended = Status.FORKED
            inbox.arrivals.clear()
        self._inboxes = []


class Inbox:
    """A bound port, with the thread that reads it.

    Events of the `wanted` type are queued. Any peer can send a datagram to a port for calls, where
    nobody would take it, so that is dropped.
    """

    def __init__(self, core: Core, number: int, wanted: int | None) -> None:
        self.core = core
        self.number = number
        self.ended = Status.OK
        # These are not copied until they are taken, so that unread ones hold their senders back.
        self.arrivals: deque[Kept] = deque()
        self._wanted = wanted
        self._endings: deque[tuple[int, str]] = deque(maxlen=256)  # Of peers, with the details.
        self._receivers: set[Waiter] = set()
        self._tags = itertools.count(1)
        self._pending: dict[int, tuple[Waiter, list[tuple[_abi.Event, bytes, bytes]]]] = {}
        self._lines: dict[object, deque[Waiter]] = {}
        self._wanting_room: set[Waiter] = set()
        self.reader = threading.Thread(target=self._read, name=f"neap-{number}", daemon=True)
        self.reader.start()

    def _read(self) -> None:
        status: int = Status.INTERNAL
        try:
            while (result := self._read_one()) == Status.OK:
                pass
            status = result
        finally:
            self.ended = Status(status)
            _wake(self._receivers)
            for waiter, _ in self._pending.copy().values():
                waiter.wake()

    def _read_one(self) -> int:
        kept = Kept()
        if status := self.core.invoke(lib.neap_receive, self.number, -1, byref(kept.pointer)):
            return status
        event = kept.fields()
        if event.type == self._wanted:
            self.arrivals.append(kept)
            _wake(self._receivers)
            return Status.OK
        if event.type in (_abi.EVENT_OUTCOME, _abi.EVENT_REPLY):
            if entry := self._pending.get(event.tag):
                waiter, ends = entry
                ends.append((event, *kept.contents()))
                waiter.wake()
        elif event.type == _abi.EVENT_PEER_DOWN:
            self._endings.append((event.peer, _details(kept.contents()[1])))
            _wake(self._receivers)
        kept.release()
        _wake(self._wanting_room)
        return Status.OK

    def take(self, waiter: Waiter, timeout: float | None) -> Steps[Kept]:
        """Waits for a message or a request."""
        deadline = _abi.deadline_after(timeout)
        try:
            self._receivers.add(waiter)
            while True:
                ended = self.ended  # Read first, since nothing arrives after it is set.
                try:
                    return self.arrivals.popleft()
                except IndexError:
                    pass
                check(ended)
                if time.monotonic_ns() >= deadline:
                    raise TimeoutError(f"nothing came to port {self.number} within {timeout} s")
                yield deadline
        finally:
            self._receivers.discard(waiter)

    def ending_of(self, waiter: Waiter, peer: int, deadline: int) -> Steps[str]:
        """Why a connection ended, or "" if that is forgotten. The event follows its outcomes."""
        deadline = min(deadline, _abi.deadline_after(1))
        try:
            self._receivers.add(waiter)
            while (details := dict(self._endings.copy()).get(peer)) is None:
                if self.ended or time.monotonic_ns() >= deadline:
                    return ""
                yield deadline
            return details
        finally:
            self._receivers.discard(waiter)

    def exchange(
        self,
        waiter: Waiter,
        destination: object,
        options: _abi.SendOptions | _abi.CallOptions,
        start: Callable[[], int],
        cancel: Callable[[], int],
    ) -> Steps[tuple[bytes, bytes]]:
        """Sees a send or a call to its end, and returns the payload and header of any reply."""
        options.tag = next(self._tags)
        ends: list[tuple[_abi.Event, bytes, bytes]] = []
        try:
            self._pending[options.tag] = waiter, ends
            yield from self._start(waiter, destination, options.deadline_ns, start)
            while not (ended := self.ended) and not ends:
                yield _abi.deadline_after(None)  # The library keeps the deadline.
        finally:
            self._pending.pop(options.tag, None)
            if not ends:
                cancel()
        if not ends:
            check(ended, OutcomeUnknownError)
        return _result(*ends[0])

    def _start(
        self, waiter: Waiter, destination: object, deadline: int, start: Callable[[], int]
    ) -> Steps[None]:
        # Only the first in a line tries, which keeps the order and spares waking them all.
        key = waiter.lane, destination
        line = self._lines.setdefault(key, deque())
        line.append(waiter)
        try:
            while True:
                check(self.ended, NotDeliveredError)
                retry = deadline
                if line[0] is waiter:
                    self._wanting_room.add(waiter)
                    if (status := start()) not in _NO_ROOM:
                        return check(status, NotDeliveredError)
                    # No event tells this port of a peer's end, or of memory that others free.
                    retry = min(deadline, time.monotonic_ns() + _SLICE_NS)
                if time.monotonic_ns() >= deadline:
                    raise NotDeliveredError(
                        Status.DEADLINE,
                        "the deadline passed while earlier sends or calls took all the room; "
                        "check that the peer reads them",
                    )
                yield retry
        finally:
            self._wanting_room.discard(waiter)
            was_first = line[0] is waiter
            line.remove(waiter)
            if not line:
                del self._lines[key]
            elif was_first:
                line[0].wake()


def _wake(waiters: set[Waiter]) -> None:
    for waiter in waiters.copy():
        waiter.wake()


def _details(header: bytes) -> str:
    return header.rstrip(b"\0").decode(errors="replace")


def _result(end: _abi.Event, payload: bytes, header: bytes) -> tuple[bytes, bytes]:
    status = Status(end.cause)
    if end.outcome != _abi.DELIVERED:
        kind = NotDeliveredError if end.outcome == _abi.FAILED else OutcomeUnknownError
        raise kind(status, _details(header) or _abi.text_of(status))
    if status != Status.OK:
        error = ServerError(status, payload.decode(errors="replace") or _abi.text_of(status))
        error.header = header if status == Status.SERVER_ERROR else b""
        raise error
    return payload, header


@atexit.register
def _close_all() -> None:
    for core in _open.copy():
        core.close(0)


def _disown_all() -> None:
    while _open:
        _open.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
