"""Calling and serving."""

import weakref
from ctypes import byref, c_uint64
from dataclasses import dataclass
from typing import Self

from . import _abi
from ._abi import Bytes, lib
from ._core import Inbox
from ._errors import Error, NotDeliveredError, Status
from ._memory import Kept
from ._ports import Peer, Receiver
from ._waiting import Steps, Waiter, in_task, in_thread


@dataclass(frozen=True)
class Reply:
    """A server's answer to a call."""

    payload: bytes
    header: bytes


class Service:
    """Makes calls, across connections and restarts of its servers. It comes from Node.service()."""

    def __init__(self, node: object, inbox: Inbox, service: int, max_reply_size: int) -> None:
        self._node = node  # It would end if it were collected.
        self._inbox = inbox
        self._id = service
        self._max_reply_size = max_reply_size
        self._close = weakref.finalize(self, inbox.core.invoke, lib.neap_service_close, service)
        self._close.atexit = False

    def call(
        self,
        payload: Bytes = b"",
        *,
        header: Bytes = b"",
        timeout: float | None = 30,
        repeatable: bool = False,
    ) -> Reply:
        """Returns the reply, or raises NotDeliveredError, OutcomeUnknownError or ServerError.

        A `repeatable` call does no harm twice, so it is made again even if it may have run. A call
        that is interrupted is cancelled, but may have run.
        """
        return Reply(*in_thread(self._call, payload, header, timeout, repeatable))

    async def call_async(
        self,
        payload: Bytes = b"",
        *,
        header: Bytes = b"",
        timeout: float | None = 30,
        repeatable: bool = False,
    ) -> Reply:
        """As call(). It is cancelled with its task."""
        return Reply(*await in_task(self._call, payload, header, timeout, repeatable))

    def close(self) -> None:
        """Cancels its calls, and ends its connections."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(
        self, waiter: Waiter, payload: Bytes, header: Bytes, timeout: float | None, repeatable: bool
    ) -> Steps[tuple[bytes, bytes]]:
        segment = _abi.segment_of(payload)
        options = _abi.CallOptions(
            flags=_abi.CALL_REPEATABLE if repeatable else 0,
            deadline_ns=_abi.deadline_after(timeout),
            max_reply_size=self._max_reply_size,
            **_abi.header_fields(header, _abi.MAX_CALL_HEADER),
        )
        invoke = self._inbox.core.invoke
        call = c_uint64()

        def start() -> int:
            status = invoke(lib.neap_call, self._id, byref(segment), 1, byref(options), byref(call))
            if status != Status.OK and not self._close.alive:
                raise NotDeliveredError(Status.CLOSED, "the service is closed; open another")
            return status

        return self._inbox.exchange(
            waiter, self._id, options, start, lambda: invoke(lib.neap_call_cancel, call)
        )


class Request:
    """A call to answer, once, from any thread. Answering never blocks.

    Without an answer its call ends as UNANSWERED, when a `with` block on it ends or when it is
    collected. `deadline` is the caller's, on the clock of time.monotonic().
    """

    def __init__(self, kept: Kept) -> None:
        self._kept = kept
        self.payload, self.header = kept.contents()
        self.peer = Peer(kept.fields().peer)
        info = _abi.RequestInfo()
        _abi.check(lib.neap_request_get_info(kept.pointer, byref(info)))
        self.deadline: float = info.deadline_ns / 1e9

    @property
    def abandoned(self) -> bool:
        """Whether nobody waits for an answer any more."""
        info = _abi.RequestInfo()
        return bool(lib.neap_request_get_info(self._kept.pointer, byref(info)) or info.abandoned)

    def reply(self, payload: Bytes = b"", *, header: Bytes = b"") -> None:
        """Raises Error with TOO_LARGE, and stays open, if the caller has no room for so much."""
        self._answer(0, payload, header)

    def fail(self, text: str, *, header: Bytes = b"") -> None:
        """Has the caller raise ServerError, with the first KiB of `text`."""
        self._answer(_abi.REPLY_ERROR, text.encode(errors="replace"), header)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._kept.release()

    def _answer(self, flags: int, payload: Bytes, header: Bytes) -> None:
        segment = _abi.segment_of(payload)
        options = _abi.ReplyOptions(flags=flags, **_abi.header_fields(header, _abi.MAX_CALL_HEADER))
        status = lib.neap_reply(self._kept.pointer, byref(segment), 1, byref(options))
        if status == Status.NOT_FOUND or (status != Status.OK and not self._kept.pointer):
            raise Error(Status.NOT_FOUND, "the request is answered or dropped; answer it only once")
        if status == Status.TOO_LARGE:
            raise Error(
                Status.TOO_LARGE,
                f"a reply of {segment.size} bytes is too large; raise the caller's max_reply_size, "
                "or this port's max_message_size",
            )
        _abi.check(status)
        self._kept.release()


class Server(Receiver[Request]):
    """Receives requests. It comes from Node.serve()."""

    def _unpack(self, kept: Kept) -> Request:
        return Request(kept)
