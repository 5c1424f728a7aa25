"""Who frees the library's objects, and when.

A call holds a reference to each of its arguments until it returns. So an object that is freed only
with the last reference to its pointer is never freed under a call, whichever thread gives it up.
That takes no lock, which a signal handler, a finalizer or a child of fork() could find held.
"""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

from ._abi import Event, lib


class Pointer(ctypes.c_void_p):
    """Starts as NULL, for the library to fill in."""

    def __init__(self, free: Callable[[int], None]) -> None:
        super().__init__()
        self._free = free

    def __del__(self) -> None:
        address, self.value = self.value, None
        if address:
            self._free(address)


class Kept:
    """An event from neap_receive(), which counts against its port until it is released."""

    def __init__(self) -> None:
        # The finalizer keeps the pointer reachable. The collector of cycles would otherwise free
        # the event while another finalizer could still bring it back into use.
        self._slot: list[Pointer | None] = [Pointer(lib.neap_message_release)]
        self._finalizer = weakref.finalize(self, self._slot.__setitem__, 0, None)
        self._finalizer.atexit = False

    @property
    def pointer(self) -> Any:
        """None once it is released, which the library refuses as a wrong argument."""
        return self._slot[0]

    def release(self) -> None:
        self._slot[0] = None

    def fields(self) -> Event:
        """A copy, whose pointers must not be followed."""
        return _fields(self.pointer)

    def contents(self) -> tuple[bytes, bytes]:
        """Copies the payload and the header."""
        pointer = self.pointer
        event = _fields(pointer)
        segments = event.payload[: event.segment_count]
        payload = b"".join([ctypes.string_at(each.data, each.size) for each in segments])
        return payload, ctypes.string_at(event.header, event.header_size)


def _fields(pointer: Pointer | None) -> Event:
    if not pointer:
        raise ReferenceError("the event has been collected as garbage, with its port")
    return Event.from_buffer_copy(ctypes.string_at(pointer, ctypes.sizeof(Event)))
