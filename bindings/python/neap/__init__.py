"""Reliable datagrams and calls over RDMA, shared memory and TCP. Start with a Node.

Timeouts are in seconds, and None is no limit. Whatever waits releases the interpreter's lock, can
be interrupted, and has a twin for asyncio whose name ends in `_async`.
"""

from ._calls import Reply, Request, Server, Service
from ._errors import Error, NotDeliveredError, OutcomeUnknownError, ServerError, Status
from ._node import Node
from ._ports import Message, Peer, Port

__all__ = [
    "Error",
    "Message",
    "Node",
    "NotDeliveredError",
    "OutcomeUnknownError",
    "Peer",
    "Port",
    "Reply",
    "Request",
    "Server",
    "ServerError",
    "Service",
    "Status",
]
