"""The 16 operations as a user might write them, with exactly the released parameters.

They share no code with the engine, so they give the right tokens only while each argument keeps
its type, shape and meaning. Only `sample` leans on its definition, for the noise.
"""

import torch
import torch.nn.functional as F

from minillm.ops.sampling import sample as defined_sample


def linear(x, weight, bias):
    assert type(weight) is torch.Tensor
    assert weight.layout == torch.strided
    assert x.ndim == 2
    product = x @ weight.T
    return product if bias is None else product + bias


def rms_norm(x, weight, eps, *, gemma=False):
    assert isinstance(eps, float)
    scale = 1 + weight if gemma else weight
    return scale * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_rms_norm(x, residual, weight, eps, *, gemma=False):
    total = x + residual
    return rms_norm(total, weight, eps, gemma=gemma), total


def silu_and_mul(x):
    gate, gated = x.chunk(2, dim=-1)
    return F.silu(gate) * gated


def gelu_and_mul(x):
    gate, gated = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * gated


def norm_linear(x, residual, norm_weight, eps, weight, bias, gate, *, gemma=False):
    total = x if residual is None else x + residual
    product = linear(rms_norm(total, norm_weight, eps, gemma=gemma), weight, bias)
    if gate is None:
        return product, total
    gates = {"silu_and_mul": silu_and_mul, "gelu_and_mul": gelu_and_mul}
    return gates[gate](product), total


def rope(x, rotation):
    tokens, _, dim = x.shape
    assert rotation.shape == (2, tokens, 1, dim)
    cos, signed_sin = rotation
    return x * cos + x.roll(dim // 2, dims=-1) * signed_sin


def write_kv(key, value, cache, slots):
    assert slots.shape == (2, len(key))
    assert slots.dtype == torch.int64
    for token, (block, place) in enumerate(slots.T.tolist()):
        cache.keys[block, :, place] = key[token]
        cache.values[block, :, place] = value[token]


def rope_and_cache(query, key, value, rotation, cache, slots, norm_weights, eps, *, gemma=False):
    if norm_weights is not None:
        query_weight, key_weight = norm_weights
        query = rms_norm(query, query_weight, eps, gemma=gemma)
        key = rms_norm(key, key_weight, eps, gemma=gemma)
    key = rope(key, rotation)
    write_kv(key, value, cache, slots)
    return rope(query, rotation), key


def attention(query, key, value, cache, batch, spec):
    assert spec.causal
    assert spec.new_keys_cached
    assert spec.alibi_slopes is None
    assert spec.output_scale is None
    assert batch.device_seq_lens.tolist() == batch.seq_lens
    assert batch.query_starts.diff().tolist() == batch.query_lens
    assert all(new <= batch.decode_width for new in batch.query_lens[: batch.num_decodes])
    assert torch.equal(batch.tables, batch.block_tables[batch.rows])
    blocks, places = batch.slots
    assert torch.equal(cache.keys[blocks, :, places], key)
    assert torch.equal(cache.values[blocks, :, places], value)

    block_size = cache.keys.shape[2]
    group = query.shape[1] // key.shape[1]
    outputs = []
    for sequence, queries in enumerate(query.split(batch.query_lens)):
        positions = torch.arange(batch.seq_lens[sequence])
        blocks = batch.block_tables[batch.rows[sequence], positions // block_size]
        keys = cache.keys[blocks, :, positions % block_size].repeat_interleave(group, dim=1)
        values = cache.values[blocks, :, positions % block_size].repeat_interleave(group, dim=1)
        distance = positions[-len(queries) :, None] - positions
        hidden = (distance < 0) | (distance >= (spec.window or len(positions)))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * spec.scale
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, values))
    return torch.cat(outputs)


def bincount(rows, tokens, prompt_lens, lengths, prompt_mask, counts):
    for row in rows.tolist():
        prompt_mask[row] = 0
        counts[row] = 0
        for token in tokens[row, : prompt_lens[row]].tolist():
            prompt_mask[row, token // 32] |= torch.tensor(1 << token % 32).int()
        for token in tokens[row, prompt_lens[row] : lengths[row]].tolist():
            counts[row, token] += 1


def apply_penalties(scores, rows, positions, penalties, prompt_mask, counts, tokens, lengths):
    assert scores.dtype == torch.float32
    vocabulary = torch.arange(scores.shape[1])
    for index, row in enumerate(rows.tolist()):
        repetition, frequency, presence = penalties[row].tolist()
        drafts = tokens[row, lengths[row] : positions[index] + 1]
        count = counts[row] + torch.bincount(drafts, minlength=len(vocabulary))
        in_prompt = (prompt_mask[row, vocabulary // 32] >> (vocabulary % 32)) & 1
        x = scores[index]
        x = torch.where(
            in_prompt + count > 0, torch.where(x > 0, x / repetition, x * repetition), x
        )
        scores[index] = x - frequency * count - presence * (count > 0)


def find_cutoffs(scores, rows, temperatures, filters):
    cutoffs = torch.full([len(scores)], -torch.inf)
    for index, row in enumerate(rows.tolist()):
        if temperatures[row] == 0:
            continue
        min_p, top_k, top_p = filters[row].tolist()
        kept = scores[index].sort(descending=True).values[: int(top_k) or None]
        odds = ((kept - kept[0]) / temperatures[row]).exp()
        odds = odds[odds >= min_p]
        mass_before = (odds.cumsum(0) - odds) / odds.sum()
        cutoffs[index] = kept[(mass_before < top_p).sum() - 1]
    return cutoffs


def sample(scores, cutoffs, rows, positions, temperatures, seeds):
    assert cutoffs.shape == rows.shape == positions.shape == (len(scores),)
    # The definition gets arguments made here, so the engine's must mean what they did.
    kept = scores.masked_fill(scores < cutoffs[:, None], -torch.inf)
    no_cutoffs = torch.full_like(cutoffs, -torch.inf)
    own_rows = torch.arange(len(scores), dtype=torch.int32)
    return defined_sample(kept, no_cutoffs, own_rows, positions, temperatures[rows], seeds[rows])


def read_tokens(tokens, block_tables, rows, positions, block_size):
    assert isinstance(block_size, int)
    blocks = block_tables[rows, positions // block_size]
    return tokens[rows, positions], torch.stack([blocks, positions % block_size]).long()


def commit(sampled, logit_starts, seq_rows, tokens, lengths, counts):
    kept = torch.full_like(sampled, -1)
    for sequence, row in enumerate(seq_rows.tolist()):
        for index in range(logit_starts[sequence], logit_starts[sequence + 1]):
            token = int(sampled[index])
            draft = int(tokens[row, lengths[row]])
            kept[index] = token
            tokens[row, lengths[row]] = token
            counts[row, token] += 1
            lengths[row] += 1
            if token != draft:
                break
    return kept
