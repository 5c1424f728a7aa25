"""Datagrams, and what a port for datagrams has in common with one for requests."""

import abc
from ctypes import byref
from dataclasses import dataclass
from typing import Generic, NewType, Self, TypeVar

from . import _abi
from ._abi import Bytes, lib
from ._core import Inbox
from ._errors import Error, Status
from ._memory import Kept
from ._waiting import Steps, Waiter, in_task, in_thread

T = TypeVar("T")

Peer = NewType("Peer", int)
"""Names one connection of one node, and is never reused."""


@dataclass(frozen=True)
class Message:
    """A datagram. To answer it, send to its `peer` and `remote_port`."""

    payload: bytes
    header: bytes
    peer: Peer
    remote_port: int


class Receiver(abc.ABC, Generic[T]):
    """Stays bound for as long as its node is open. `for` and `async for` receive until then."""

    def __init__(self, node: object, inbox: Inbox) -> None:
        self._node = node  # It would end if it were collected.
        self._inbox = inbox

    @property
    def number(self) -> int:
        return self._inbox.number

    def receive(self, timeout: float | None = None) -> T:
        """Raises TimeoutError, or Error with CLOSED once the node has closed and all is read."""
        return self._unpack(in_thread(self._inbox.take, timeout))

    async def receive_async(self, timeout: float | None = None) -> T:
        """As receive(). Cancelling it loses nothing."""
        return self._unpack(await in_task(self._inbox.take, timeout))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            return self.receive()
        except Error as error:
            if error.status == Status.CLOSED:
                raise StopIteration from None
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.receive_async()
        except Error as error:
            if error.status == Status.CLOSED:
                raise StopAsyncIteration from None
            raise

    @abc.abstractmethod
    def _unpack(self, kept: Kept) -> T:
        ...


class Port(Receiver[Message]):
    """Sends and receives datagrams. It comes from Node.bind()."""

    def send(
        self,
        peer: Peer,
        remote_port: int,
        payload: Bytes = b"",
        *,
        header: Bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """Returns once the datagram is queued on the peer's port.

        Otherwise it raises NotDeliveredError or OutcomeUnknownError. If it is interrupted, the
        datagram is given up, but may still arrive.
        """
        in_thread(self._send, peer, remote_port, payload, header, timeout)

    async def send_async(
        self,
        peer: Peer,
        remote_port: int,
        payload: Bytes = b"",
        *,
        header: Bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """As send(). Those of one loop to one destination arrive in the order that they started."""
        await in_task(self._send, peer, remote_port, payload, header, timeout)

    def _send(
        self,
        waiter: Waiter,
        peer: int,
        remote_port: int,
        payload: Bytes,
        header: Bytes,
        timeout: float | None,
    ) -> Steps[None]:
        peer = _abi.unsigned("the peer", peer, 64)
        to = peer, _abi.unsigned("the remote port", remote_port, 16)
        segment = _abi.segment_of(payload)
        options = _abi.SendOptions(
            flags=_abi.SEND_REPORT,
            deadline_ns=_abi.deadline_after(timeout),
            **_abi.header_fields(header, _abi.MAX_HEADER),
        )
        invoke = self._inbox.core.invoke
        try:
            yield from self._inbox.exchange(
                waiter,
                to,
                options,
                lambda: invoke(lib.neap_send, self.number, *to, byref(segment), 1, byref(options)),
                lambda: invoke(lib.neap_cancel, self.number, peer, options.tag),
            )
        except Error as error:
            # Such a status says only that the connection is over, and not why.
            if Status.UNREACHABLE <= error.status <= Status.NO_SUCH_PEER:
                peers = self._inbox.core.peers
                if details := (yield from peers.ending_of(waiter, peer, options.deadline_ns)):
                    error.args = error.status, f"{error} ({details})"
            raise

    def _unpack(self, kept: Kept) -> Message:
        event = kept.fields()
        message = Message(*kept.contents(), event.peer, event.remote_port)
        kept.release()
        return message
