"""Attention's interface and its backends: docs/attention.md and attention/interface.py."""

from functools import partial

import pytest
import torch

from minillm.ops import kv_cache
from minillm.ops.attention import Attention, AttentionSpec, Batch, KVCache, interface
from minillm.ops.attention.loop import loop_attention
from tests.released import user_ops
from tests.released.common import assert_right_tokens, assert_still_takes, greedy, load

BLOCK_TABLES = [[2, 0], [1, 3]]
SPEC = AttentionSpec(0.25)


def arguments(query_lens, seq_lens):
    """Those of a backend, for two sequences, with 4 heads over 2 and blocks of 16."""
    batch = Batch.build(query_lens, seq_lens, torch.tensor(BLOCK_TABLES), 16)
    cache = KVCache(torch.randn(4, 2, 16, 16), torch.randn(4, 2, 16, 16))
    blocks, places = batch.slots
    key = cache.keys[blocks, :, places]
    value = cache.values[blocks, :, places]
    return torch.randn(sum(query_lens), 4, 16), key, value, cache, batch, SPEC


def test_the_types_can_also_be_imported_from_where_they_are_defined():
    assert interface.Batch is Batch
    assert interface.AttentionSpec is AttentionSpec
    assert kv_cache.KVCache is KVCache


def test_a_spec_and_a_cache_have_the_released_fields():
    def released_spec(
        scale, causal=True, window=None, alibi_slopes=None, new_keys_cached=True, output_scale=None
    ): ...

    assert_still_takes(AttentionSpec, released_spec)
    assert_still_takes(KVCache, lambda keys, values, key_scale=1.0, value_scale=1.0: ...)
    assert SPEC._replace(window=3).window == 3


def test_a_cache_unpacks_into_its_four_fields():
    # It is a tuple, so a fifth field would break this line in a user's function.
    keys, values, key_scale, value_scale = KVCache("keys", "values", 2.0, 3.0)
    assert [keys, values, key_scale, value_scale] == ["keys", "values", 2.0, 3.0]


def test_the_functions_take_the_released_arguments():
    assert_still_takes(Batch.build, lambda query_lens, seq_lens, block_tables, block_size: ...)
    assert_still_takes(Attention, lambda backend="auto": ...)
    assert_still_takes(Attention(), lambda query, key, value, cache, batch, spec: ...)
    assert_still_takes(Attention().explain, lambda query, cache, batch, spec: ...)
    assert_still_takes(loop_attention, lambda query, key, value, cache, batch, spec: ...)


def test_build_fills_in_the_released_fields_of_a_batch():
    batch = Batch.build([1, 2], [17, 2], torch.tensor(BLOCK_TABLES), 16)
    assert batch.query_lens == [1, 2]
    assert batch.seq_lens == [17, 2]
    assert batch.query_starts.tolist() == [0, 1, 3]
    assert batch.device_seq_lens.tolist() == [17, 2]
    assert batch.rows.tolist() == [0, 1]
    assert batch.block_tables.tolist() == [[2, 0], [1, 3]]
    assert batch.slots.tolist() == [[0, 1, 1], [0, 0, 1]]
    assert batch.num_decodes == 1
    assert batch.decode_width == 1
    assert batch.shared_len is None
    assert batch.memo == {}
    assert batch.tables.tolist() == [[2, 0], [1, 3]]
    assert batch.has_prefix is True


@pytest.mark.parametrize(
    "optional", [{}, {"num_decodes": 1, "decode_width": 1, "shared_len": None, "memo": {}}]
)
def test_a_batch_can_be_made_by_keyword(optional):
    query, key, value, cache, built, spec = arguments([1, 2], [17, 2])
    batch = Batch(
        query_lens=[1, 2],
        seq_lens=[17, 2],
        query_starts=torch.tensor([0, 1, 3], dtype=torch.int32),
        device_seq_lens=torch.tensor([17, 2], dtype=torch.int32),
        rows=torch.tensor([1, 0], dtype=torch.int32),
        block_tables=torch.tensor([[1, 3], [2, 0]], dtype=torch.int32),
        slots=torch.tensor([[0, 1, 1], [0, 0, 1]]),
        **optional,
    )
    expected = user_ops.attention(query, key, value, cache, built, spec)
    torch.testing.assert_close(Attention()(query, key, value, cache, batch, spec), expected)


@pytest.mark.parametrize("backend", ["auto", "fused", "batched", "loop", "padded"])
def test_this_backend_can_be_called_by_name(backend):
    given = arguments([3, 18], [3, 18])
    torch.testing.assert_close(Attention(backend)(*given), user_ops.attention(*given))


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "choice"),
    [([3, 18], [3, 18], "fused"), ([1, 1], [17, 18], "batched"), ([1, 18], [17, 20], "loop")],
)
def test_explain_names_the_choice_and_then_what_was_passed_over(query_lens, seq_lens, choice):
    query, _, _, cache, batch, spec = arguments(query_lens, seq_lens)
    explanation = Attention().explain(query, cache, batch, spec)
    assert explanation.startswith(choice)
    assert "not triton" in explanation


def test_loop_attention_calls_a_function_of_one_sequence(reference):
    shapes = set()

    def attend(query, keys, values, spec):
        shapes.add((query.shape, keys.shape, values.shape))
        positions = torch.arange(keys.shape[1])
        is_later = positions > positions[-query.shape[1] :, None]
        scores = query @ keys.repeat_interleave(2, dim=0).mT * spec.scale
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        return weights @ values.repeat_interleave(2, dim=0)

    llm = load(ops={"attention": partial(loop_attention, attend=attend)})
    assert_right_tokens(llm, reference, params=greedy(2, logprobs=0))
    prefill = (4, 4, 16), (2, 4, 16), (2, 4, 16)
    decode = (4, 1, 16), (2, 5, 16), (2, 5, 16)
    assert shapes == {prefill, decode}


def test_the_layers_of_a_step_share_a_memo_that_the_next_step_does_not_see():
    layers_before = []

    def attention(query, key, value, cache, batch, spec):
        layers_before.append(batch.memo.get("layers", 0))
        batch.memo["layers"] = layers_before[-1] + 1
        return loop_attention(query, key, value, cache, batch, spec)

    load(ops={"attention": attention}).generate([[5, 6]], greedy(3))
    assert layers_before == [0, 1, 0, 1, 0, 1]
