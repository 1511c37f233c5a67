"""The course's streaming service."""

import asyncio
from contextlib import aclosing

import pytest

from minillm.course import tiny_model
from minillm.course.given import load_weights
from minillm.course.my_engine.service import Service
from minillm.course.stages import Sizes, Stage
from tests.helpers import greedy, ids


@pytest.fixture
def service():
    service = Service(Stage(5, load_weights(tiny_model()), Sizes(num_speculative_tokens=2)).engine)
    yield service
    service.close()
    assert not service.thread.is_alive()
    assert not any(service.engine.scheduler.pool.ref_counts)


async def read(service, prompt, params):
    return [token_id async for token_id in service.stream(prompt, params)]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, timeout=120))


def test_readers_get_their_own_tokens(service, reference):
    async def read_all():
        return await asyncio.gather(*(read(service, ids(n), greedy(n)) for n in range(3, 9)))

    for length, output in enumerate(run(read_all()), 3):
        assert len(output) == length
        reference.assert_tokens(ids(length), output)


def test_a_reader_that_leaves_aborts_its_request(service):
    async def leave_then_ask_again():
        async with aclosing(service.stream(ids(3), greedy(4000))) as tokens:
            await anext(tokens)
        await read(service, ids(4), greedy(1))

    run(leave_then_ask_again())
    assert not service.engine.has_unfinished_requests()


@pytest.mark.parametrize("bad_prompt", [[], "text"])
def test_a_refused_request_fails_alone(service, bad_prompt):
    async def both():
        requests = [read(service, ids(3), greedy(30)), read(service, bad_prompt, greedy())]
        return await asyncio.gather(*requests, return_exceptions=True)

    output, error = run(both())
    assert len(output) == 30
    assert isinstance(error, ValueError)


def test_a_step_that_fails_is_told_to_its_readers_and_the_service_goes_on(service):
    service.engine.propose = lambda token_ids, limit: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(read(service, ids(3), greedy()))
    service.engine.propose = lambda token_ids, limit: []
    assert len(run(read(service, ids(3), greedy()))) == 10


def test_closing_ends_an_open_stream_and_refuses_new_ones(service):
    async def close_in_mid_stream():
        async for _ in service.stream(ids(3), greedy(4000)):
            service.close()

    with pytest.raises(RuntimeError, match="closed"):
        run(close_in_mid_stream())
    with pytest.raises(RuntimeError, match="closed"):
        run(read(service, ids(3), greedy()))


def test_a_reader_whose_loop_has_closed_harms_no_later_one(service):
    loop = asyncio.new_event_loop()
    abandoned = service.stream(ids(3), greedy(50))
    loop.run_until_complete(anext(abandoned))
    loop.close()
    assert len(run(read(service, ids(4), greedy(60)))) == 60


def test_a_second_service_on_an_engine_closes_the_first(service):
    second = Service(service.engine)
    assert not service.thread.is_alive()
    assert len(run(read(second, ids(3), greedy()))) == 10
    second.close()
