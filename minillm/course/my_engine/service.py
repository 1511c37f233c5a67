"""A streaming service. One thread steps the engine, and asyncio's readers wait for their tokens."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from minillm.course.given import SamplingParams

from .engine import Engine
from .request import Request

Message = int | Exception | None  # a token, a failure, or the end


@dataclass
class Reader:
    send: Callable[[Message], object]  # may be called from any thread
    num_sent: int = 0


class Service:
    """Only its own thread touches the engine and `readers`. The others send it commands."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.readers: dict[Request, Reader] = {}
        self.commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.is_open = True
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def add(self, request: Request, reader: Reader) -> None:
        """A request that the engine refuses fails its own reader, and no other."""
        try:
            self.engine.add_request(request)
            self.readers[request] = reader
        except ValueError as error:
            reader.send(error)

    def abort(self, request: Request) -> None:
        self.readers.pop(request, None)
        self.engine.abort(request)

    def deliver(self, request: Request) -> None:
        """Send a request's reader the tokens that it has not had, and then any end."""
        reader = self.readers[request]
        for token_id in request.output[reader.num_sent :]:
            reader.send(token_id)
            reader.num_sent += 1
        if request.finished:
            reader.send(None)
            del self.readers[request]

    def fail_all(self, error: Exception) -> None:
        for request, reader in list(self.readers.items()):
            reader.send(error)
            self.abort(request)

    def run(self) -> None:
        """Obey the commands between steps. With no request to step, sleep until one comes."""
        while self.is_open:
            try:
                if self.readers and self.commands.empty():
                    for chunk in self.engine.step():
                        self.deliver(chunk.request)
                else:
                    command = self.commands.get()
                    command()
            except Exception as error:  # a reader that is not told would wait for ever
                self.fail_all(error)

    async def stream(self, prompt: list[int], params: SamplingParams) -> AsyncIterator[int]:
        """A request's tokens, as they are made. A reader that leaves early aborts it."""
        if not self.is_open:
            raise RuntimeError("the service is closed")
        request = Request(prompt, params)
        messages: asyncio.Queue[Message] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        reader = Reader(
            send=lambda message: loop.call_soon_threadsafe(messages.put_nowait, message)
        )
        self.commands.put(partial(self.add, request, reader))
        try:
            while True:
                message = await messages.get()
                if message is None:
                    return
                if isinstance(message, Exception):
                    raise message
                yield message
        finally:
            self.commands.put(partial(self.abort, request))

    def close(self) -> None:
        """End the thread, and tell the readers that are left."""

        def stop() -> None:
            self.is_open = False
            self.fail_all(RuntimeError("the service is closed"))

        self.commands.put(stop)
        self.thread.join()
