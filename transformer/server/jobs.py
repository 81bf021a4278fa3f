"""Runs the blocking work of requests on threads, with admission control and cancellation."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from transformer.server.batcher import cancel_event


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def make_overload_error(reason: str) -> HTTPException:
    return HTTPException(429, f"The server is busy: {reason}. Try again shortly.", {"Retry-After": "1"})


class JobPool:
    """Every admitted job has a thread, so it waits only in the batcher."""

    def __init__(self, max_count: int, noun: str) -> None:
        self.max_count, self.noun, self.active_count = max_count, noun, 0
        self.executor = ThreadPoolExecutor(max_count, noun)

    def check_capacity(self) -> None:
        if self.active_count >= self.max_count:
            raise make_overload_error(f"{self.max_count} {self.noun} are in progress")

    async def run_job[T](self, request: Request, function: Callable[[], T]) -> T:
        """`request` has been read. If its client leaves, raises ClientDisconnect once the job has stopped."""
        self.check_capacity()
        event = Event()

        def run_function() -> T:
            cancel_event.set(event)
            return function()

        self.active_count += 1
        job = asyncio.wrap_future(self.executor.submit(run_function))
        watcher = asyncio.create_task(_wait_for_disconnect(request))
        watcher.add_done_callback(lambda _: event.set())
        try:
            await asyncio.wait([job])
        finally:
            watcher.cancel()
            self.active_count -= 1
        if event.is_set():
            _ = job.cancelled() or job.exception()  # otherwise asyncio would log the exception, with its message
            raise ClientDisconnect
        return job.result()
