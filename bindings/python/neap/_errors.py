"""The statuses of neap.h, and the exceptions that carry them."""

import enum


class Status(enum.IntEnum):
    """A status of neap.h, without its prefix."""

    OK = 0
    FLOW_FULL = 1
    PEER_FULL = 2
    BUDGET_FULL = 3
    NO_MEMORY = 20
    ADDRESS_IN_USE = 21
    NO_SUCH_PORT = 22
    DRAINING = 23
    DEADLINE = 24
    CANCELLED = 25
    SYSTEM_ERROR = 26
    NO_EVENT = 27
    UNREACHABLE = 40
    PEER_CLOSED = 41
    PEER_RESTARTED = 42
    TIMED_OUT = 43
    NO_SUCH_PEER = 44
    INVALID_ARGUMENT = 60
    TOO_LARGE = 61
    BAD_PROFILE = 62
    BAD_PLUGIN = 63
    NO_DEVICE = 64
    LOCKED_MEMORY = 65
    PORT_IN_USE = 66
    BUDGET_TOO_SMALL = 67
    TOO_MANY_FLOWS = 68
    INCOMPATIBLE = 69
    CLOSED = 70
    NOT_FOUND = 71
    NOT_BOUND = 72
    INTERNAL = 73
    BAD_COOKIE = 74
    NOT_ALLOWED = 75
    FORKED = 76
    WRONG_MODE = 77
    NEEDS_RESTART = 78
    SERVER_ERROR = 79
    UNANSWERED = 80

    @classmethod
    def _missing_(cls, value: object) -> "Status | None":
        # A later library may have more.
        if not isinstance(value, int):
            return None
        status = int.__new__(cls, value)
        status._name_, status._value_ = f"STATUS_{value}", value
        return status


class Error(Exception):
    """Anything that Neap refuses or reports. A send or a call raises one of the subclasses."""

    def __init__(self, status: Status, text: str) -> None:
        super().__init__(status, text)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


class NotDeliveredError(Error):
    """The datagram certainly did not arrive, or the call certainly did not run."""


class OutcomeUnknownError(Error):
    """The datagram may have arrived, or the call may have run. Either may still happen."""


class ServerError(Error):
    """The server had the call, and failed it (SERVER_ERROR) or dropped it (UNANSWERED)."""

    header = b""
