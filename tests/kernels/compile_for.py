"""Compile every kernel for a card that is not here: `python -m tests.kernels.compile_for 90`.

The real launchers run on CPU tensors, with a driver that names the card and launches nothing.
So what is compiled has the tile sizes and specialisations that the card would get.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from minillm.ops.kv_cache import FP8, KVCache
from minillm.ops.table import triton_ops
from minillm_kernels import matmul, overlap, paged_attention
from minillm_kernels.card import Card

CARDS = {
    75: Card((7, 5), 40, 64 * 1024),
    80: Card((8, 0), 108, 163 * 1024),
    86: Card((8, 6), 28, 99 * 1024),
    90: Card((9, 0), 132, 227 * 1024),
}


def launch_attention(card, dtype, cache_dtype, heads, kv_heads, dim, window=None, width=1):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    qkv = torch.zeros(64, heads + 2 * kv_heads, dim, dtype=dtype)
    query, key, value = qkv.split([heads, kv_heads, kv_heads], dim=1)
    cache = KVCache(*torch.zeros(2, 4, kv_heads, 16, dim).to(cache_dtype))
    norms = tuple(torch.zeros(2, dim, dtype=dtype)) if dim > 64 else None
    places = torch.zeros(2, 64, 1, dim), cache, zeros(2, 64).long()
    triton_ops()["rope_and_cache"](query, key, value, *places, norms, 1e-6)
    out = torch.zeros(query.shape).to(cache_dtype)
    for decodes, seqs, shared in ((1, 2, None), (512, 512, None), (64, 64, zeros(1)))[
        : 3 if dim == 128 else 1
    ]:
        where = paged_attention.Sequences(
            zeros(4), zeros(seqs), zeros(4), zeros(4, 16), decodes, width, shared
        )
        paged_attention.paged_attention(query, cache, where, out, 0.1, window, None)


def launch_everything(card):
    matmul.card_of = overlap.card_of = paged_attention.card_of = lambda device: card
    half = torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    launch_attention(card, half, half, 32, 8, 128)
    launch_attention(card, half, half, 4, 1, 256, window=512, width=5)
    launch_attention(card, torch.float32, torch.float32, 9, 3, 64)
    if card.has_fp8:
        launch_attention(card, half, FP8, 16, 8, 128)

    ops = triton_ops(matvec=True)
    x, weight = torch.zeros(4, 576, dtype=half), torch.zeros(576, dtype=half)
    ops["rms_norm"](x, weight, 1e-6, gemma=True, var_hidden_size=64)
    ops["add_rms_norm"](x, x, weight, 1e-6)
    matrix = torch.zeros(576, 576, dtype=half)
    ops["norm_linear"](x[:2], x[:2], weight, 1e-6, matrix, weight, "gelu_and_mul")
    ops["linear"](x[:1], matrix, None)
    ops["linear"](x, matrix, weight)
    if card.capability == (9, 0):
        for tiles in (matmul.SHORT, matmul.TALL):
            matmul.matmul(x, matrix, weight, "gelu_and_mul", tiles)
    ops["silu_and_mul"](x)
    ops["gelu_and_mul"](x)
    scores, floats = torch.zeros(4, 50_257), torch.zeros(4, 3)
    index, table = torch.zeros(4, dtype=torch.int32), torch.zeros(4, 64, dtype=torch.int32)
    ops["read_tokens"](table, table, index, index, 16)
    ops["commit"](index, index, index, table, index, table)
    ops["bincount"](index, table, index, index, table, table)
    ops["apply_penalties"](scores, index, index, floats, table, table, table, index)
    ops["find_cutoffs"](scores, index, floats, floats)
    ops["sample"](scores, floats, index, index, floats, index.long())


def main(architecture):
    compiled, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        compiled.append((kernel.name, kernel.metadata.shared))

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch_everything(CARDS[architecture])
    print(json.dumps({"limit": CARDS[architecture].shared_bytes, "compiled": compiled}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
