import io
import math

import pytest
import torch
from PIL import Image

from minillm import course
from minillm.course.checkers import paged_kv_cache as checkers
from minillm.course.dry_run import dry_engine
from minillm.course.figures.blocks import holders, live_block_map
from minillm.course.jobs import Job, job, random_ids
from minillm.course.trace import record
from minillm.engine import BlockPool
from tests.course.lessons import solutions

solved = solutions("paged_kv_cache")


def ignores_the_table(pages, table, length):
    return solved.read_slots(pages, torch.arange(len(table)), length)


def reads_whole_blocks(pages, table, length):
    return solved.read_slots(pages, table, len(table) * pages.shape[2])


def shares_nothing(prompts, size):
    return sum(math.ceil(len(prompt) / size) for prompt in prompts)


def shares_partial_blocks(prompts, size):
    return len({tuple(p[: start + size]) for p in prompts for start in range(0, len(p), size)})


@pytest.mark.parametrize(
    ("name", "wrong", "hint"),
    [
        ("read_slots", ignores_the_table, "index into the table"),
        ("read_slots", reads_whole_blocks, "partly filled"),
        ("read_slots", lambda *args: solved.read_slots(*args).transpose(0, 1), "Transpose"),
        ("blocks_needed", shares_nothing, "share it"),
        ("blocks_needed", shares_partial_blocks, "Only full blocks"),
        ("choose_victim", lambda free: free[0].number, "fewest hits"),
        ("choose_victim", lambda free: min(free, key=lambda b: b.hits).number, "empty block"),
        ("choose_victim", lambda free: 1, "block's number"),
    ],
)
def test_a_wrong_answer_gets_its_hint(name, wrong, hint, capsys):
    assert not course.check(getattr(checkers, name), wrong)
    assert hint in capsys.readouterr().out


def test_the_engine_reads_its_cache_with_the_solution(reference):
    ops = {"attention": checkers.attention_with(solved.read_slots)}
    with course.load(2, course.tiny_model(), ops=ops) as llm:
        trace = record(llm.engine, [Job(str(n), random_ids(n, 0), 5) for n in (15, 16, 17, 32)])
    for result in trace.results.values():
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)


def test_the_eviction_solution_keeps_a_popular_prefix_that_lru_loses(reference):
    chats = [Job(str(i), [*random_ids(96, 0), 20 + i], 2) for i in range(3)]
    traffic = [*chats[:2], job("one", 130, 2), job("two", 130, 2), chats[2]]
    cached = []
    for pool_cls in (BlockPool, checkers.pool_with(solved.choose_victim)):
        options = {"num_gpu_blocks_override": 16, "max_num_seqs": 1, "block_pool_cls": pool_cls}
        with course.load(2, course.tiny_model(), **options) as llm:
            result = record(llm.engine, traffic).results["2"]
        reference.assert_tokens(result.prompt_token_ids, result.outputs[0].token_ids)
        cached.append(result.num_cached_tokens)
    assert cached == [0, 96]


def test_the_block_map_knows_who_holds_which_positions():
    trace = record(dry_engine(block_size=4), [Job(name, random_ids(6, 0), 2) for name in "AB"])
    assert holders(trace.steps[0], 4) == {
        0: (["A", "B"], range(4)),
        1: (["A"], range(4, 6)),
        2: (["B"], range(4, 6)),
    }


def test_the_live_block_map_has_a_still_and_a_frame_for_each_step(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    live_block_map("title", record(dry_engine(num_blocks=4, block_size=4), [job("A", 3, 3)]), 1)
    assert Image.open(io.BytesIO(shown[0].data)).n_frames == 1 + 3
