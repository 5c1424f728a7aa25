"""The node, from which everything else comes."""

import asyncio
import json
import os
import weakref
from collections.abc import Mapping
from ctypes import byref, c_uint64
from typing import Self

from . import _abi
from ._abi import lib
from ._calls import Server, Service
from ._core import Core, Inbox
from ._ports import Peer, Port


class Node:
    """One instance of the library. Any thread or task may use it, and all that comes from it.

    `profile` is a YAML file, and `settings` go over it, as in {"memory.budget": "64MiB"}. A node
    that is collected, or still open at exit, is closed with a timeout of 0. In a child of fork(),
    an inherited one raises Error with FORKED.
    """

    def __init__(
        self,
        profile: str | os.PathLike[str] | None = None,
        *,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        # The library takes each value as YAML, of which JSON is a part.
        texts = [
            _abi.c_string(f"{key}={json.dumps(value, default=os.fspath, ensure_ascii=False)}")
            for key, value in (settings or {}).items()
        ]
        self._core = Core(None if profile is None else _abi.c_string(profile), texts)
        self._calling: dict[int, Inbox] = {}  # Services with one size of reply share a port.
        weakref.finalize(self, self._core.abandon).atexit = False

    def bind(self, port: int = 0, *, max_message_size: int | None = None) -> Port:
        """Binds a port for datagrams, or a free one for 0.

        It reserves room for its largest message, by default the profile's limits.message_size.
        """
        return Port(self, self._core.bind(port, 0, max_message_size or 0))

    def serve(self, port: int, *, max_message_size: int | None = None) -> Server:
        """As bind(), for requests. The size bounds their replies too."""
        return Server(self, self._core.bind(port, _abi.PORT_SERVES, max_message_size or 0))

    def listen(self) -> list[str]:
        """Starts to accept peers, and returns the addresses. Bind the ports first."""
        self._core.explained(lib.neap_node_listen)
        return self._core.addresses()

    def connect(self, addresses: str) -> Peer:
        """Starts a connection for datagrams, to the first that answers of "a:18700, b:18700"."""
        peer = c_uint64()
        self._core.explained(lib.neap_connect_by_name, _abi.c_string(addresses), None, byref(peer))
        return Peer(peer.value)

    def disconnect(self, peer: Peer, timeout: float | None = 5) -> None:
        """Starts to end a connection, whose sends have `timeout` to finish. Does not block."""
        number = _abi.unsigned("the peer", peer, 64)
        _abi.check(self._core.invoke(lib.neap_peer_close, number, _abi.nanoseconds(timeout)))

    def service(self, addresses: str, port: int, *, max_reply_size: int = 65536) -> Service:
        """Names `port` at any of `addresses`, which are as for connect(). Does not block.

        A server sets `max_reply_size` aside for each call, so less lets more run at once.
        """
        to = _abi.c_string(addresses), _abi.unsigned("the port", port, 16)
        size = max(_abi.unsigned("max_reply_size", max_reply_size, 64), 1)  # 0 means a default.
        inbox = self._calling.get(size)
        if inbox is None:
            inbox = self._calling[size] = self._core.bind(0, _abi.PORT_CALLS, size)
        service = c_uint64()
        self._core.explained(lib.neap_service_open, inbox.number, *to, None, byref(service))
        return Service(self, inbox, service.value, size)

    def close(self, timeout: float | None = 5) -> None:
        """Gives requests, calls and sends `timeout` to finish, and says goodbye to the peers.

        Whoever still waits then gets an Error. If it is interrupted, the node ends at once.
        """
        self._core.close(_abi.nanoseconds(timeout))

    async def close_async(self, timeout: float | None = 5) -> None:
        """As close(), while other tasks go on."""
        timeout_ns = _abi.nanoseconds(timeout)
        try:
            await asyncio.to_thread(self._core.close, timeout_ns)
        finally:
            self._core.abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()
