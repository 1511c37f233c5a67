"""The parts whose counts are exact only with no network in between."""

import asyncio

from minillm import SamplingParams
from minillm.course.dry_run import dry_engine
from minillm.outputs import StepOutput
from minillm.server.mailboxes import Mailboxes
from minillm.server.order import Order, Prompt
from minillm.server.schemas import Body
from minillm.server.worker import Worker


def test_each_step_is_handed_over_once_and_an_abort_takes_effect_before_the_next():
    steps = []

    def hand_over(outputs):
        steps.append("".join(output.request_id for output in outputs))
        if len(steps) == 2:
            worker.abort("a")
            worker.add_request("c", [1], SamplingParams(max_tokens=2))
        if not worker.engine.has_unfinished_requests():
            worker.stop()

    worker = Worker(dry_engine(), hand_over)
    for name in "ab":
        worker.add_request(name, [1], SamplingParams(max_tokens=5))
    worker.run()
    assert steps == ["ab", "ab", "bc", "bc", "b"]


def test_past_the_rate_of_events_tokens_are_merged_but_the_first_and_last_do_not_wait():
    async def scenario():
        mailboxes = Mailboxes(events_per_second=1e-3)
        mailbox = mailboxes.open(Order(Body(stream=True), [Prompt(None, [1])], SamplingParams()))
        [request_id], taken = mailbox.first_choice, []
        mailboxes.deliver([StepOutput("of a client that has left", 0, [0], "", None, None, None)])
        for letter in "abcde":
            reason = "length" if letter == "e" else None
            mailboxes.deliver([StepOutput(request_id, 0, [0], letter, None, reason, None)])
            await asyncio.sleep(0.001)
            if mailbox.ready.is_set():
                taken += [piece.text for piece in await mailbox.take()]
        return taken, mailbox.exhausted

    assert asyncio.run(scenario()) == (["a", "bcde"], True)
