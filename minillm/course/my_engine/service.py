"""A streaming service. One thread steps the engine, and asyncio's readers wait for their tokens."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import ClassVar

from minillm.course.given import SamplingParams

from .engine import Engine
from .request import Request

Message = int | Exception | None  # a token, a failure, or the end


class Reader:
    """The queue of one stream. It is made on an event loop, and filled from the engine's thread."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.messages: asyncio.Queue[Message] = asyncio.Queue()
        self.num_sent = 0

    def send(self, message: Message) -> None:
        with suppress(RuntimeError):  # its loop has closed, so nobody is waiting
            self.loop.call_soon_threadsafe(self.messages.put_nowait, message)


class Service:
    """Only its own thread touches the engine and `readers`. The others send it commands."""

    of_engine: ClassVar[dict[Engine, "Service"]] = {}

    def __init__(self, engine: Engine) -> None:
        if engine in Service.of_engine:  # two threads stepping one engine would corrupt it
            Service.of_engine[engine].close()
        Service.of_engine[engine] = self
        self.engine = engine
        self.readers: dict[Request, Reader] = {}
        self.commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.is_open = True  # to new streams
        self.has_stopped = False
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def add(self, request: Request, reader: Reader) -> None:
        """A request that the engine refuses fails its own reader, and no other."""
        try:
            self.engine.add_request(request)
            self.readers[request] = reader
        except Exception as error:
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
        while not self.has_stopped:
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
        request = Request(prompt, params)
        reader = Reader()
        self.commands.put(partial(self.add, request, reader))
        try:
            if not self.is_open:  # asked only now, in case it closed just before the command
                raise RuntimeError("the service is closed")
            while True:
                message = await reader.messages.get()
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
            self.has_stopped = True
            self.fail_all(RuntimeError("the service is closed"))

        self.is_open = False
        self.commands.put(stop)
        self.thread.join()
        if Service.of_engine.get(self.engine) is self:
            del Service.of_engine[self.engine]
