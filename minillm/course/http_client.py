"""A client that notes when each event arrives, and is light enough not to be what is measured."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import h11


@dataclass
class Exchange:
    """One request as its client saw it. Times are those of `time.perf_counter`."""

    sent: float
    status: int = 0
    events: list[dict[str, Any]] = field(default_factory=list)  # a whole answer counts as one
    times: list[float] = field(default_factory=list)

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [choice for event in self.events for choice in event.get("choices", ())]

    @property
    def text(self) -> str:
        return "".join(choice["text"] for choice in self.choices)

    @property
    def token_ids(self) -> list[int]:
        """Needs `return_token_ids` in the request."""
        return [token_id for choice in self.choices for token_id in choice["token_ids"]]

    @property
    def time_to_first_token(self) -> float:
        return self.times[0] - self.sent

    @property
    def pauses(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.times)]


async def post(url: str, body: dict[str, Any]) -> AsyncGenerator[int | bytes, None]:
    """Yields the status of a completion, then its bytes as they come. Closing it hangs up."""
    address, content = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        http = h11.Connection(h11.CLIENT)
        headers = [("Host", address.netloc), ("Content-Type", "application/json")]
        headers.append(("Content-Length", str(len(content))))
        head = http.send(h11.Request(method="POST", target="/v1/completions", headers=headers))
        writer.write(head + http.send(h11.Data(content)))
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(2**16))
            elif isinstance(event, h11.Response):
                yield event.status_code
            elif isinstance(event, h11.Data):
                yield bytes(event.data)
    finally:
        writer.close()


async def ask(url: str, body: dict[str, Any], leave_after: int | None = None) -> Exchange:
    """Posts a completion. With `leave_after`, hangs up once that many events have come."""
    exchange, unread = Exchange(time.perf_counter()), b""
    async with aclosing(post(url, body)) as parts:
        async for part in parts:
            if isinstance(part, int):
                exchange.status = part
                continue
            *events, unread = (unread + part).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    exchange.times.append(time.perf_counter())
                    exchange.events.append(json.loads(event.removeprefix(b"data: ")))
            if leave_after is not None and len(exchange.events) >= leave_after:
                return exchange
    if unread:
        exchange.times.append(time.perf_counter())
        exchange.events.append(json.loads(unread))
    return exchange
