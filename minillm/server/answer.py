"""The life of one request, from joining the batch to its last byte or its client's leaving."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from fastapi.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from minillm.server.errors import ApiError
from minillm.server.mailboxes import Mailbox, Mailboxes
from minillm.server.order import Order
from minillm.server.replies import Reply, event
from minillm.server.worker import Worker

CLIENT_LEFT = 499  # as nginx calls it. Nobody is there to receive it
NO_BUFFERING = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for any proxy on the way


@dataclass
class Answer(Response):
    """Invariant: however it ends, its requests leave the engine and its mailbox is closed."""

    order: Order
    make_reply: Callable[[Mailbox], Reply]
    mailboxes: Mailboxes
    worker: Worker
    background = None  # FastAPI looks for this on a response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        mailbox = self.mailboxes.open(self.order)
        watching = asyncio.create_task(fail_on_disconnect(mailbox, receive))
        try:
            for request_id, prompt in zip(mailbox.first_choice, self.order.prompts, strict=True):
                self.worker.add_request(request_id, prompt.token_ids, self.order.params)
            reply = self.make_reply(mailbox)
            if self.order.body.stream:
                stream = events(mailbox, reply)
                response = StreamingResponse(stream, 200, NO_BUFFERING, "text/event-stream")
                await response.stream_response(send)
            else:
                whole = await asyncio.to_thread(reply.whole, await mailbox.take())
                await Response(whole, media_type="application/json")(scope, receive, send)
        finally:
            watching.cancel()
            self.mailboxes.close(mailbox)
            for request_id in mailbox.first_choice:
                self.worker.abort(request_id)  # harmless if it has finished


async def fail_on_disconnect(mailbox: Mailbox, receive: Receive) -> None:
    """A failed write would not tell us: a request that is queued, or not streamed, writes none."""
    while (await receive())["type"] != "http.disconnect":
        pass
    mailbox.fail(ApiError(CLIENT_LEFT, "the client has left"))


async def events(mailbox: Mailbox, reply: Reply) -> AsyncIterator[str]:
    try:
        while not mailbox.exhausted:
            pieces = await mailbox.take()
            if sum([len(piece.logprobs) for piece in pieces]) > 64 or reply.order.echo:
                yield await asyncio.to_thread(reply.events, pieces)  # too long for the loop
            else:
                yield reply.events(pieces)
        yield reply.last_events()
    except ApiError as error:  # the status has been sent, so it can only be told in the stream
        yield event(error.body())
