"""Compile every kernel for a card that is not here: `python -m tests.kernels.compile_for 90`.

The real launchers run on CPU tensors, with a driver that names the card and launches nothing.
So what is compiled has the tile sizes and specialisations that the card would get.
"""

import json
import re
import sys
import warnings
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from minillm_kernels import attention, experts, invariant, linear, matmul, pdl
from minillm_kernels.activations import gelu_and_mul, silu_and_mul
from minillm_kernels.attention import decode
from minillm_kernels.card import Card
from minillm_kernels.drafts import look_up_drafts, place_chunks
from minillm_kernels.kv_cache import rope_and_cache
from minillm_kernels.logprobs import logprobs
from minillm_kernels.masks import apply_masks
from minillm_kernels.norms import add_rms_norm, rms_norm
from minillm_kernels.penalties import apply_penalties, bincount
from minillm_kernels.quantized import fp8_matmul
from minillm_kernels.quantized import linear as quantized_linear
from minillm_kernels.quantized import matmul as quantized_matmul
from minillm_kernels.quantized.fp8_tokens import round_tokens
from minillm_kernels.quantized.layout import QuantizedWeight, pack_codes
from minillm_kernels.quantized.tiles import weight_only_tiles
from minillm_kernels.sampling import find_cutoffs, sample
from minillm_kernels.tokens import commit, read_tokens
from minillm_kernels.widen import widen

PENDING_PRODUCTS = r"wgmma.wait_group.sync.aligned [1-9]"
CARDS = {
    75: Card((7, 5), 40, 64 * 1024),  # T4
    80: Card((8, 0), 108, 163 * 1024),  # A100
    86: Card((8, 6), 28, 99 * 1024),  # RTX 3060
    89: Card((8, 9), 128, 99 * 1024),  # RTX 4090
    90: Card((9, 0), 132, 227 * 1024),  # H100
    100: Card((10, 0), 148, 227 * 1024),  # B200
    120: Card((12, 0), 170, 99 * 1024),  # RTX 5090
}


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def batch_of(num_decodes, num_seqs, decode_width=1, shares_prefix=False):
    return SimpleNamespace(
        query_starts=ints(num_seqs + 1),
        device_seq_lens=ints(num_seqs),
        rows=ints(num_seqs),
        block_tables=ints(4, 16),
        num_decodes=num_decodes,
        decode_width=decode_width,
        cohort_starts=ints(num_decodes + 1) if shares_prefix else None,
        shared_lens=ints(num_decodes) if shares_prefix else None,
    )


def launch_attention(batches, dtype, cache_dtype, *, heads, kv_heads, dim, window=None, **options):
    qkv = torch.zeros(64, heads + 2 * kv_heads, dim, dtype=dtype)
    query, key, value = qkv.split([heads, kv_heads, kv_heads], dim=1)
    keys, values = torch.zeros(2, 4, kv_heads, 16, dim).to(cache_dtype)
    cache = (keys, values, 1.0, 1.0)
    norm_weights = tuple(torch.zeros(2, dim, dtype=dtype)) if dim > 64 else None
    rotation = torch.zeros(2, 64, 1, dim)
    rope_and_cache(query, key, value, rotation, cache, ints(2, 64).long(), norm_weights, 1e-6)
    out = torch.zeros(query.shape).to(cache_dtype)
    for batch in batches:
        attention.paged_attention(
            query, cache, batch, out, scale=0.1, window=window, output_scale=None, **options
        )


def launch_attention_variants(card, half):
    mixed = [batch_of(num_decodes=1, num_seqs=2)]
    drafts = [batch_of(num_decodes=1, num_seqs=2, decode_width=5)]
    # This one batch launches all four attention kernels.
    shared = [batch_of(num_decodes=64, num_seqs=65, shares_prefix=True)]
    if card.capability == (9, 0):
        # These variants have the same tiles, so one card is enough for them.
        unsplit = batch_of(num_decodes=512, num_seqs=512)
        shared += [mixed[0], unsplit]
    launch_attention(shared, half, half, heads=32, kv_heads=8, dim=128)
    launch_attention(drafts, half, half, heads=4, kv_heads=1, dim=256, window=512)
    launch_attention(mixed, torch.float32, torch.float32, heads=9, kv_heads=3, dim=64)
    if card.capability >= (8, 0):
        decodes = [batch_of(num_decodes=2, num_seqs=2)]
        launch_attention(decodes, half, half, heads=32, kv_heads=8, dim=128, batch_invariant=True)
    if card.has_fp8:
        batches = shared if card.capability == (9, 0) else mixed
        launch_attention(batches, half, torch.float8_e4m3fn, heads=16, kv_heads=8, dim=128)


def launch_layer(half):
    x = torch.zeros(1024, 576, dtype=half)
    vector = torch.zeros(576, dtype=half)
    matrix = torch.zeros(576, 576, dtype=half)
    rms_norm(x, vector, 1e-6, gemma=True, var_hidden_size=64)
    add_rms_norm(x, x, vector, 1e-6)
    silu_and_mul(x)
    gelu_and_mul(x)
    linear.linear(x[:1], matrix, None)
    linear.linear(x[:4], matrix, vector)
    for part in (x[:2], x[:4], x):
        linear.norm_linear(part, part, vector, 1e-6, matrix, vector, "gelu_and_mul")


def launch_invariant_products(card, half):
    x = torch.zeros(64, 576, dtype=half)
    matrix = torch.zeros(576, 576, dtype=half)
    if card.capability == (9, 0):
        for tiles in invariant.HOPPER_TILES:
            matmul.matmul(x, matrix, None, tiles=tiles)
    if card.capability >= (8, 0):
        invariant.linear(x, matrix, x[0], gate="silu_and_mul")


def launch_experts(half):
    for dtype in (half, torch.float32):
        gate_up = torch.zeros(8, 2 * 200, 256, dtype=dtype)
        down = torch.zeros(8, 256, 200, dtype=dtype)
        for num_tokens in (1, 4, 64, 128, 1024):
            x = torch.zeros(num_tokens, 256, dtype=dtype)
            experts.experts(x, *experts.route(x[:, :8], 2, True, ints(1)), gate_up, down)


def quantized_weight(bits, group_size):
    """Of 576 outputs and 576 inputs. With no bits, it is FP8. Integers in groups have zeros."""
    scales = torch.zeros(576, triton.cdiv(576, group_size))
    if bits is None:
        data = torch.zeros(576, 576).to(torch.float8_e4m3fn)
        return QuantizedWeight(data, scales, None, 8, group_size, 576)
    words = pack_codes(torch.zeros(576, 576, dtype=torch.uint8), bits)
    zeros = scales.to(torch.uint8) if group_size < 576 else None
    return QuantizedWeight(words, scales, zeros, bits, group_size, 576)


def launch_quantized_products(card, half):
    x = torch.zeros(1024, 576, dtype=half)
    int4 = quantized_weight(4, 64)
    fp8s = [quantized_weight(None, 576), quantized_weight(None, 128)] if card.has_fp8 else []
    for weight in (int4, quantized_weight(8, 576), *fp8s):
        quantized_linear.norm_linear(x[:1], x[:1], x[0], 1e-6, weight, x[0], "silu_and_mul")
        quantized_matmul.matmul(x[:16], weight, None, fixed_order=True)
    quantized_linear.dequantize(int4, half)
    for num_tokens in (16, 32, 64, 128):
        for dtype in (half, torch.float32):
            tiles = weight_only_tiles(num_tokens, int4, card, dtype, fixed_order=False)
            quantized_matmul.matmul_in_splits(x.to(dtype), int4, None, "silu_and_mul", tiles, 2)
    for weight in fp8s:
        for num_tokens in (64, 8192):
            many = torch.zeros(num_tokens, 576, dtype=half)
            tokens, _ = round_tokens(many, residual=many, norm_weight=x[0], eps=1e-6)
            fp8_matmul.fp8_matmul(tokens, weight, x[0], gate="silu_and_mul")
        fp8_matmul.fp8_matmul(tokens, weight, None)  # with no gate, twice as much is stored


def launch_sampler(half):
    scores, _ = widen(torch.zeros(4, 50_257, dtype=half))
    floats = torch.zeros(4, 3)
    index = ints(4)
    table = ints(4, 64)
    read_tokens(table, table, index, index, 16)
    commit(index, index, index, table, index, table)
    apply_masks(scores, index, table)
    bincount(index, table, index, index, table, table)
    apply_penalties(scores, index, index, floats, table, table, table, index)
    find_cutoffs(scores, index, floats, floats)
    sample(scores, floats, index, index, floats, index.long())
    logprobs(scores.to(half), index, 5)
    place_chunks(index, index, index, index, index, index, index)
    look_up_drafts(table, index, index, index, 2, 4)


def launch_everything(card):
    quantized = (fp8_matmul, quantized_linear, quantized_matmul)
    for module in (attention, decode, experts, invariant, linear, matmul, pdl, *quantized):
        module.card_of = lambda device: card
    half = torch.bfloat16 if card.capability >= (8, 0) else torch.float16
    launch_attention_variants(card, half)
    launch_layer(half)
    launch_invariant_products(card, half)
    launch_experts(half)
    launch_quantized_products(card, half)
    launch_sampler(half)


def main(architecture):
    launches = []
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernel = run(self, *args, warmup=True, **options)
        launches.append(
            {
                "name": kernel.name,
                "shared_bytes": kernel.metadata.shared,
                "fp_fusion": options.get("enable_fp_fusion"),
                "positional_arguments": len(args),
                "leaves_products_running": bool(re.search(PENDING_PRODUCTS, kernel.asm["ptx"])),
            }
        )

    triton.JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        launch_everything(CARDS[architecture])
    report = {
        "limit": CARDS[architecture].shared_bytes,
        "launches": launches,
        "warnings": [f"{warning.filename}: {warning.message}" for warning in caught],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
