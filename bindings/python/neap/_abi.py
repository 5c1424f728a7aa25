"""What the package uses of neap.h, and the conversion of arguments for it.

ctypes releases the interpreter's lock for each of these functions.
"""

import ctypes
import math
import operator
import os
import time
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t
from ctypes import c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, Status

Bytes = bytes | bytearray | memoryview

PORT_SERVES = 8
PORT_CALLS = 16
MAX_HEADER = 256
MAX_CALL_HEADER = 192
SEND_REPORT = 1
CALL_REPEATABLE = 1
REPLY_ERROR = 1
EVENT_MESSAGE = 1
EVENT_OUTCOME = 2
EVENT_PEER_DOWN = 5
EVENT_REQUEST = 8
EVENT_REPLY = 9
DELIVERED = 1
FAILED = 2


class Sized(ctypes.Structure):
    def __init__(self, **fields: object) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


class Segment(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t)]


class PortOptions(Sized):
    _fields_ = [
        ("size", c_uint32),
        ("flags", c_uint32),
        ("max_message_size", c_uint64),
        ("reserve_bytes", c_uint64),
        ("queue_limit_bytes", c_uint64),
        ("keys", c_void_p),
        ("key_count", c_size_t),
        ("peer_limit_bytes", c_uint64),
    ]


class SendOptions(Sized):
    _fields_ = [
        ("size", c_uint32),
        ("flags", c_uint32),
        ("tag", c_uint64),
        ("deadline_ns", c_int64),
        ("header", c_char_p),
        ("header_size", c_size_t),
    ]


class CallOptions(Sized):
    _fields_ = [
        ("size", c_uint32),
        ("flags", c_uint32),
        ("tag", c_uint64),
        ("deadline_ns", c_int64),
        ("header", c_char_p),
        ("header_size", c_size_t),
        ("max_reply_size", c_uint64),
        ("bulk", Segment),
        ("peer", c_uint64),
    ]


class ReplyOptions(Sized):
    _fields_ = [
        ("size", c_uint32),
        ("flags", c_uint32),
        ("tag", c_uint64),
        ("header", c_char_p),
        ("header_size", c_size_t),
    ]


class RequestInfo(Sized):
    _fields_ = [
        ("size", c_uint32),
        ("abandoned", c_uint32),
        ("deadline_ns", c_int64),
        ("max_reply_size", c_uint64),
        ("bulk_size", c_uint64),
        ("bulk", ctypes.c_ubyte * 32),
    ]


class Event(ctypes.Structure):
    _fields_ = [
        ("type", c_uint16),
        ("outcome", c_uint16),
        ("cause", c_int32),
        ("peer", c_uint64),
        ("port", c_uint16),
        ("remote_port", c_uint16),
        ("header_size", c_uint32),
        ("header", c_void_p),
        ("payload", POINTER(Segment)),
        ("segment_count", c_uint32),
        ("payload_size", c_uint32),
        ("tag", c_uint64),
        ("internal", c_void_p),
    ]


_P = c_void_p
# Each has its result first, and then its parameters.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "neap_status_text": (c_char_p, c_int32),
    "neap_string_free": (None, _P),
    "neap_profile_load": (c_int32, c_char_p, _P, c_size_t, _P, _P),
    "neap_profile_free": (None, _P),
    "neap_node_open": (c_int32, _P, _P, _P, _P),
    "neap_node_start_thread": (c_int32, _P, c_uint16),
    "neap_node_listen": (c_int32, _P, _P),
    "neap_node_address": (c_char_p, _P, c_size_t),
    "neap_node_close": (None, _P, c_int64),
    "neap_node_destroy": (None, _P),
    "neap_port_bind": (c_int32, _P, _P, _P, _P),
    "neap_connect_by_name": (c_int32, _P, c_char_p, _P, _P, _P),
    "neap_peer_close": (c_int32, _P, c_uint64, c_int64),
    "neap_send": (c_int32, _P, c_uint16, c_uint64, c_uint16, _P, c_size_t, _P),
    "neap_cancel": (c_int32, _P, c_uint16, c_uint64, c_uint64),
    "neap_receive": (c_int32, _P, c_uint16, c_int64, _P),
    "neap_message_release": (None, _P),
    "neap_service_open": (c_int32, _P, c_uint16, c_char_p, c_uint16, _P, _P, _P),
    "neap_service_close": (c_int32, _P, c_uint64),
    "neap_call": (c_int32, _P, c_uint64, _P, c_size_t, _P, _P),
    "neap_call_cancel": (c_int32, _P, c_uint64),
    "neap_reply": (c_int32, _P, _P, c_size_t, _P),
    "neap_request_get_info": (c_int32, _P, _P),
}


def _load() -> ctypes.CDLL:
    # In an installed tree this file is in lib/python/neap, and the library is in lib.
    beside = Path(__file__).resolve().parent.parent.parent / "libneap.so.1"
    try:
        library = ctypes.CDLL(str(beside) if beside.exists() else beside.name)
        for name, (result, *parameters) in FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        raise ImportError(
            f"{error}; install a Neap as recent as this package, or name its lib directory in "
            "LD_LIBRARY_PATH"
        ) from error
    return library


lib = _load()


def text_of(status: int) -> str:
    return str(lib.neap_status_text(status).decode())


def check(status: int, kind: type[Error] = Error) -> None:
    if status != Status.OK:
        raise kind(Status(status), text_of(status))


def explained(function: Any, *arguments: object) -> None:
    """Calls a function whose last parameter is `why`, and raises that text if it fails."""
    why = c_char_p()
    try:
        if status := function(*arguments, ctypes.byref(why)):
            text = why.value.decode(errors="replace") if why.value else text_of(status)
            raise Error(Status(status), text)
    finally:
        lib.neap_string_free(why)


def unsigned(name: str, value: int, bits: int) -> int:
    """Checks a range, since ctypes would silently drop the high bits."""
    value = operator.index(value)
    if not 0 <= value < 1 << bits:
        raise ValueError(f"{name} is {value}; it must be from 0 to {(1 << bits) - 1}")
    return value


def c_string(text: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(text)
    if b"\0" in encoded:
        raise ValueError(f"{text!r} has a NUL in it; remove that")
    return encoded


def frozen(data: Bytes) -> bytes:
    """Copies what another thread could resize while the library reads it."""
    return data if type(data) is bytes else memoryview(data).tobytes()


def segment_of(payload: Bytes) -> Segment:
    data = frozen(payload)
    segment = Segment(ctypes.cast(c_char_p(data), c_void_p), len(data))
    segment.owner = data
    return segment


def header_fields(header: Bytes, limit: int) -> dict[str, object]:
    data = frozen(header)
    if len(data) > limit:
        raise ValueError(f"the header has {len(data)} bytes; put all over {limit} in the payload")
    return {"header": data, "header_size": len(data)}


def nanoseconds(timeout: float | None) -> int:
    """A timeout of None, or of over a century, is a century. A negative one has run out."""
    century = 100 * 365 * 86400
    if timeout is not None and math.isnan(timeout):
        raise ValueError("the timeout is NaN; give seconds, or None for no limit")
    return int(1e9 * (century if timeout is None else min(max(timeout, 0), century)))


def deadline_after(timeout: float | None) -> int:
    return time.monotonic_ns() + nanoseconds(timeout)
