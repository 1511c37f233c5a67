"""What an engine chose to run on, and why, as text."""

import textwrap
from collections import Counter, defaultdict

import torch

from minillm.engine.engine import Engine
from minillm.model.blocks import Mlp
from minillm.model.decoder import Decoder
from minillm.model.expert_config import ExpertsConfig
from minillm.ops.matrix import DenseMatrix, Matrix
from minillm.ops.table import OP_NAMES, TORCH_OPS, replaced_parts
from minillm.runner.runner import Runner
from minillm.settings import Choice, Settings
from minillm_kernels.card import card_of

SAMPLE_TOKENS = (1, 2, 16, 256, 4096)


def describe(engine: Engine[Runner], settings: Settings, memory_account: str) -> str:
    runner = engine.runner
    limits = engine.limits
    other_attention = settings.options.attention_backend
    if "attention" in (settings.options.ops or {}):
        other_attention = "your own"
    elif other_attention == "auto":
        other_attention = "PyTorch's, chosen for each step"
    graphs = f"{len(runner.graphs.captured)} captured"
    facts = {
        "device": describe_device(settings),
        "ranks": settings.ranks,
        "dtype": f"{name_of(settings.dtype)}, with a {name_of(settings.cache_dtype)} cache",
        "kernels": either(settings.triton_kernels, "Triton", "PyTorch"),
        "attention": either(settings.triton_attention, "Triton", other_attention),
        "ops": describe_ops(settings, has_experts=runner.config.experts is not None),
        "products": describe_products(runner.step.model, settings),
        "experts": describe_experts(runner.config.experts),
        "packing": either(settings.packing, "on", "off"),
        "matrices": describe_matrices(runner.step.model),
        "graphs": either(settings.graphs, graphs, "off"),
        "running ahead": either(settings.running_ahead, "on", "off"),
        "drafting ahead": either(settings.drafting_ahead, "on", "off") if engine.drafter else "",
        "step": f"up to {limits.max_num_seqs} sequences and {limits.max_num_batched_tokens} tokens",
        "context": f"up to {limits.max_model_len} tokens",
        "pool": f"{limits.num_blocks} blocks of {limits.block_size} tokens",
        "memory": memory_account,
    }
    lines = []
    for subject, fact in facts.items():
        for line in fact.splitlines():
            for part in textwrap.wrap(line, 85):
                lines.append(f"{subject:15}{part}")
                subject = ""
    return "\n".join(lines)


def either(choice: Choice, if_on: str, if_off: str) -> str:
    return f"{if_on if choice else if_off} ({choice.why})"


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_device(settings: Settings) -> str:
    asked = f"device={str(settings.options.device)!r}"
    if settings.device.type == "cuda":
        return f"{settings.device}, {torch.cuda.get_device_name(settings.device)} ({asked})"
    return f"cpu, with {torch.get_num_threads()} threads ({asked})"


def describe_ops(settings: Settings, has_experts: bool) -> str:
    kernels = settings.kernels()
    replaced = settings.options.ops or {}
    names = defaultdict(list)
    for name in OP_NAMES:
        if name in replaced:
            names["your own"].append(name)
        elif name in ("route", "experts") and not has_experts:
            continue
        elif replaced_parts(name, replaced):
            names["unfused, since a part is your own"].append(name)
        elif name != "attention":
            is_definition = getattr(kernels, name) is getattr(TORCH_OPS, name)
            names["PyTorch" if is_definition else "Triton"].append(name)
    return "\n".join(f"{source}: {', '.join(own)}" for source, own in names.items())


def describe_products(model: Decoder, settings: Settings) -> str:
    replaced = settings.options.ops or {}
    if "linear" in replaced:
        return "your own"
    if settings.options.batch_invariant:
        return "matmul.py's, which sum in one order (batch_invariant=True)"
    if settings.kernels().linear is TORCH_OPS.linear:
        return "PyTorch's, on the matrices as they are stored"
    layer = model.layers[0]
    matrices = {
        "qkv_proj": layer.attention.qkv_proj.weight,
        "o_proj": layer.attention.o_proj.weight,
    }
    if isinstance(layer.mlp, Mlp):
        matrices["gate_up_proj"] = layer.mlp.gate_up_proj.weight
        matrices["down_proj"] = layer.mlp.down_proj.weight
    matrices["lm_head"] = model.lm_head
    if "norm_linear" in replaced:
        matrices.pop("qkv_proj")
        matrices.pop("gate_up_proj", None)
    lines = [f"for {', '.join(map(str, SAMPLE_TOKENS))} tokens:"]
    for name, matrix in matrices.items():
        gated = name == "gate_up_proj" and not replaced_parts("norm_linear", replaced)
        products = [product_for(count, matrix, settings, gated) for count in SAMPLE_TOKENS]
        lines.append(f"{name}: {', '.join(products)}")
    return "\n".join(lines)


def product_for(num_tokens: int, matrix: Matrix, settings: Settings, gated: bool) -> str:
    card = card_of(settings.device)
    if isinstance(matrix, DenseMatrix):
        from minillm_kernels.linear import choose_product

        return choose_product(num_tokens, matrix.shape, settings.dtype, card, gated=gated)
    from minillm.quantization.products import product_for as quantized_product_for

    return quantized_product_for(num_tokens, matrix, settings.dtype, card)


def describe_experts(experts: ExpertsConfig | None) -> str:
    if experts is None:
        return ""
    return (
        f"{experts.top_k} of {experts.num_experts} for each token, in {len(experts.layers)} layers"
    )


def describe_matrices(model: Decoder) -> str:
    holders = [place.holder for places in model.named_weights.values() for place in places]
    counts: Counter[str] = Counter()
    num_bytes: Counter[str] = Counter()
    for matrix in dict.fromkeys(holder for holder in holders if isinstance(holder, Matrix)):
        counts[matrix.storage] += 1
        num_bytes[matrix.storage] += matrix.nbytes
    return "\n".join(
        f"{count} {storage}, {num_bytes[storage] / 2**20:,.1f} MiB"
        for storage, count in counts.items()
    )
