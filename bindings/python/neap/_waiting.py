"""Runs an operation on a thread, or in a task.

An operation is written once, as a generator. To sleep until its waiter is woken, it yields the
latest moment to go on, in nanoseconds of the monotonic clock. It may be resumed early. It is closed
if its caller is interrupted or cancelled.
"""

import asyncio
import contextlib
import queue
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar, cast

T = TypeVar("T")
Steps = Generator[int, None, T]


class Waiter(NamedTuple):
    wake: Callable[[], None]  # Any thread may call it, at any time.
    lane: object  # Waiters with the same one run on one thread, and keep their order.


def _seconds_until(moment: int) -> float:
    return max(moment - time.monotonic_ns(), 0) / 1e9


def in_thread(operation: Callable[..., Steps[T]], *arguments: object) -> T:
    # Unlike a condition, this queue can be used from signal handlers and finalizers.
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    with contextlib.closing(operation(Waiter(lambda: bell.put(None), bell), *arguments)) as steps:
        while True:
            try:
                moment = next(steps)
            except StopIteration as end:
                return cast(T, end.value)
            with contextlib.suppress(queue.Empty):
                # A signal that lands on another thread does not end the sleep.
                bell.get(timeout=min(_seconds_until(moment), 0.25))


async def in_task(operation: Callable[..., Steps[T]], *arguments: object) -> T:
    loop = asyncio.get_running_loop()
    bell = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(bell.set)

    with contextlib.closing(operation(Waiter(wake, loop), *arguments)) as steps:
        while True:
            try:
                moment = next(steps)
            except StopIteration as end:
                return cast(T, end.value)
            timer = loop.call_later(_seconds_until(moment), bell.set)
            try:
                await bell.wait()
            finally:
                timer.cancel()
            bell.clear()
