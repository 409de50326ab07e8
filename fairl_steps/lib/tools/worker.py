"""A thread for the user's code, which may hang, may be asynchronous, or may insist on always running in one thread."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Worker:
    """Unlike an executor's, its thread does not keep the process from ending."""

    def __init__(self) -> None:
        self.waiting: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        for function, future in iter(self.waiting.get, None):
            try:
                result = function()
                if inspect.iscoroutine(result):
                    result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
                future.set_result(result)
            except BaseException as error:  # Even a call of `sys.exit` has to reach whoever waits.
                future.set_exception(error)

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self.waiting.put((function, future))
        return future

    def close(self) -> None:
        """The thread ends once it has done what it was given."""
        self.waiting.put(None)


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    worker = Worker()
    future = worker.submit(function)
    worker.close()
    return future
