"""Checkpoints that other tools wrote give the logits of those tools' own dequantisation."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minillm.course import Reference, tiny_model
from minillm.model.config import read_config
from minillm.quantization.matrices import QuantizedMatrix, dequantize
from minillm.quantization.rounding import round_to_fp8
from tests.model.test_loading import edit_config, edit_weights
from tests.model.tiny_families import tiny
from tests.quantization.checkpoints.originals import PROMPT, original_weight
from tests.quantization.stored import (
    CHECKPOINTS,
    DOWN,
    LAYER,
    NAMES,
    copy_of,
    load,
    logits_of,
    matrices_of,
    quantization_of,
    tensors_of,
)

BY_OUTPUT = "with a scale for each output"
DOWN_FORMS = {  # how down_proj is kept, and whether it has zeros
    "auto-round-awq": ("int4 in groups of 32", True),
    "auto-round-fp8-block": ("FP8 in groups of 128", False),
    "auto-round-gptq": ("int4 in groups of 128", False),
    "auto-round-gptq-8-bits": (f"int8 {BY_OUTPUT}", False),
    "auto-round-gptq-asymmetric": ("int4 in groups of 32", True),
    "auto-round-gptq-short-groups": ("int4 in groups of 128", False),
    "auto-round-own": ("int8 in groups of 32", False),
    "auto-round-own-asymmetric": ("int4 in groups of 64", True),
    "llmcompressor-fp8-block": ("FP8 in groups of 128", False),
    "llmcompressor-fp8-channel": (f"FP8 {BY_OUTPUT}", False),
    "llmcompressor-fp8-static": (f"FP8 {BY_OUTPUT}", False),
    "llmcompressor-mixed": ("int4 in groups of 64", False),
    "llmcompressor-w4a16": ("int4 in groups of 128", False),
    "llmcompressor-w4a16-asymmetric": ("int4 in groups of 32", True),
    "llmcompressor-w8a16": (f"int8 {BY_OUTPUT}", False),
    "llmcompressor-w8a8": (f"int8 {BY_OUTPUT}", False),
}
LARGEST_ERRORS = {"int4": 0.16, "int8": 0.012, "FP8": 0.035}  # relative to the weights' norm


def expected_logits(folder):
    return load_file(folder / "expected.safetensors")["logits"]


def assert_expected_logits(folder):
    torch.testing.assert_close(logits_of(load(folder)), expected_logits(folder), atol=1e-4, rtol=0)


def down_proj(name):
    return matrices_of(load(CHECKPOINTS / name))[f"{DOWN}.weight"].holder


def forms_of(llm):
    def form(matrix):
        is_quantized = isinstance(matrix, QuantizedMatrix)
        return (matrix.storage, matrix.weight.zeros is not None) if is_quantized else None

    return {name: form(place.holder) for name, place in matrices_of(llm).items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_logits(name):
    assert_expected_logits(CHECKPOINTS / name)


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_with_the_default_products(name):
    """These may round their inputs to bfloat16. Unpadded, the prompt is too short for FP8's."""
    eager = {"enforce_eager": True} if "fp8" in name else {}
    llm = load(CHECKPOINTS / name, ops=None, device="auto", dtype="auto", **eager)
    expected = expected_logits(CHECKPOINTS / name)
    assert (logits_of(llm) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if "fp8" in name])
def test_a_step_that_a_graph_pads_has_the_logits_of_tokens_rounded_to_fp8(name):
    def rounding_linear(x, weight, bias):
        is_lm_head = len(weight) == read_config(CHECKPOINTS / name).vocab_size
        rounded = x if is_lm_head else dequantize(round_to_fp8(x)).to(x.dtype)
        return torch.nn.functional.linear(rounded, weight, bias)

    options = {"device": "cuda", "dtype": "float16"}
    definition = load(
        CHECKPOINTS / name, ops={"linear": rounding_linear}, enforce_eager=True, **options
    )
    expected = logits_of(definition)[1:]  # a single token is not padded
    actual = logits_of(load(CHECKPOINTS / name, ops=None, **options))[1:]
    assert (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_near_the_originals(name):
    for weight_name, (matrix, outputs, order) in matrices_of(load(CHECKPOINTS / name)).items():
        weight = matrix.dense()[outputs]
        original = original_weight(weight_name, weight.shape).float()
        error = (weight - original[... if order is None else order]).norm() / original.norm()
        if isinstance(matrix, QuantizedMatrix):
            assert 0 < error < LARGEST_ERRORS[matrix.storage.split()[0]], weight_name
            assert all(part.is_contiguous() for part in matrix.weight[:3] if part is not None)
        else:
            assert error == 0, weight_name


@pytest.mark.parametrize("name", sorted({*DOWN_FORMS, *NAMES}))
def test_the_form_in_memory_and_that_of_dummy_weights(name, tmp_path):
    forms = forms_of(load(CHECKPOINTS / name))
    assert forms[f"{DOWN}.weight"] == DOWN_FORMS[name]
    assert read_config(CHECKPOINTS / name).quantization.is_fp8 == ("fp8" in name)

    shutil.copy(CHECKPOINTS / name / "config.json", tmp_path)
    dummy = load(tmp_path, load_format="dummy")
    assert forms_of(dummy) == forms
    for place in matrices_of(dummy).values():
        assert 0.019 < place.holder.dense().std() < 0.021
        assert abs(place.holder.dense().mean()) < 0.001


def test_the_checkpoints_have_the_awkward_cases():
    assert (down_proj("auto-round-gptq").weight.scales < 0).any()
    for name in ("auto-round-awq", "auto-round-own-asymmetric", "llmcompressor-w4a16-asymmetric"):
        assert {0, 15} <= set(down_proj(name).weight.zeros.flatten().tolist())
    phi3 = matrices_of(load(CHECKPOINTS / "llmcompressor-w4a16-asymmetric"))
    assert phi3[f"{LAYER}.self_attn.qkv_proj.weight"].order is not None
    assert read_config(CHECKPOINTS / "llmcompressor-w8a16").is_wrapped


def test_the_scales_of_the_cache():
    folder = CHECKPOINTS / "llmcompressor-fp8-static"
    [cache] = load(folder, kv_cache_dtype="fp8").engine.runner.step.caches
    tensors = tensors_of(folder)
    assert cache.key_scale == tensors[f"{LAYER}.self_attn.k_scale"].item() != 1
    assert cache.value_scale == tensors[f"{LAYER}.self_attn.v_scale"].item() != 1


def test_a_checkpoint_that_quantises_only_the_cache(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    fields = quantization_of(CHECKPOINTS / "llmcompressor-fp8-static")
    edit_config(folder, quantization_config=fields | {"config_groups": {}, "format": "dense"})
    assert read_config(folder).quantization is None


@pytest.mark.parametrize(
    ("model", "scale_name", "input_name", "shape"),
    [
        ("llama, biases", "weight_scale", "input_scale", ()),  # as AutoFP8 writes
        ("mistral3, with vision", "weight_scale_inv", "activation_scale", ()),  # as Mistral does
        ("phi3, partial rope", "weight_scale", "input_scale", (1,)),
        ("qwen3", "weight_scale", "input_scale", (-1, 1)),  # one for each output
    ],
)
def test_fp8_without_blocks(tmp_path, model, scale_name, input_name, shape):
    quantized = shutil.copytree(tiny(model), tmp_path / "quantised")
    dequantized = shutil.copytree(tiny(model), tmp_path / "dequantised")
    stored = {}
    meant = {}
    for name, weight in tensors_of(quantized).items():
        if name.endswith("_proj.weight") and "vision" not in name:
            largest = weight.abs().amax(dim=1) if -1 in shape else weight.abs().max()
            scale = largest.reshape(shape) / 440
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + scale_name] = scale
            stored[name.removesuffix("weight") + input_name] = torch.tensor(0.5)
            meant[name] = stored[name].float() * scale
    edit_weights(quantized, stored)
    edit_weights(dequantized, meant)
    fields = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    edit_config(quantized, quantization_config=fields)
    expected = Reference(dequantized).logits(PROMPT)
    torch.testing.assert_close(logits_of(load(quantized)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("field", ["checkpoint_format", "format"])
def test_gptq_v2(tmp_path, field):
    """auto-round's own asymmetric layout is that one under another name."""
    folder = copy_of(
        "auto-round-own-asymmetric", tmp_path, quant_method="gptq", **{field: "gptq_v2"}
    )
    assert_expected_logits(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("auto-round-gptq", {"checkpoint_format": "gptq_v2"}),  # its zeros are still less 1
        ("auto-round-gptq", {"desc_act": True, "static_groups": True}),
        ("auto-round-gptq", {"sym": False}),
        ("auto-round-gptq", {"bits": 8, "dynamic": {"+:.*": {"bits": 4}}}),
        ("auto-round-gptq-8-bits", {"desc_act": True}),  # it has one group
        ("auto-round-awq", {"version": "GEMM", "modules_to_not_convert": None}),
        ("auto-round-awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}),
        ("auto-round-fp8-block", {"modules_to_not_convert": ["*.mlp.gate", "model.visual."]}),
        ("llmcompressor-w4a16", {"sparsity_config": {"format": "dense"}}),
    ],
)
def test_other_ways_to_say_the_same(tmp_path, name, changes):
    assert_expected_logits(copy_of(name, tmp_path, **changes))


def test_a_quantization_config_inside_the_text_config(tmp_path):
    folder = copy_of("llmcompressor-w8a16", tmp_path)
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    assert_expected_logits(folder)


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_targets_with_a_wrappers_names(tmp_path, prefix):
    [group] = quantization_of(CHECKPOINTS / "llmcompressor-w8a16")["config_groups"].values()
    groups = {"text": group | {"targets": [f"re:{prefix}.layers"]}}
    assert_expected_logits(copy_of("llmcompressor-w8a16", tmp_path, config_groups=groups))


def test_the_most_specific_target_decides(tmp_path):
    groups = quantization_of(CHECKPOINTS / "llmcompressor-mixed")["config_groups"]
    names = [f"{LAYER}.self_attn.{letter}_proj" for letter in "qkv"]
    groups = {
        "class": groups["attention"] | {"targets": ["Linear"]},
        "regex": groups["mlp"] | {"targets": ["re:.*_proj"]},
        "names": groups["attention"] | {"targets": names},
    }
    assert_expected_logits(copy_of("llmcompressor-mixed", tmp_path, config_groups=groups))


def test_autogptqs_biases_of_zeros(tmp_path):
    folder = copy_of("auto-round-gptq", tmp_path)
    edit_weights(folder, {f"{DOWN}.bias": torch.zeros(128, dtype=torch.float16)})
    assert_expected_logits(folder)


def test_zero_points_as_older_compressed_tensors_stored_them(tmp_path):
    symmetric = copy_of("llmcompressor-w4a16", tmp_path)
    edit_weights(symmetric, {f"{DOWN}.weight_zero_point": torch.zeros(128, 2, dtype=torch.int8)})
    assert_expected_logits(symmetric)

    asymmetric = copy_of("llmcompressor-w4a16-asymmetric", tmp_path)
    words = tensors_of(asymmetric)[f"{DOWN}.weight_zero_point"]
    unpacked = [(word >> shift & 15) - 8 for word in words for shift in range(0, 32, 4)]
    edit_weights(asymmetric, {f"{DOWN}.weight_zero_point": torch.stack(unpacked).to(torch.int8)})
    assert_expected_logits(asymmetric)


def test_a_stack_with_a_symmetric_part_and_an_asymmetric_one(tmp_path):
    name = "auto-round-gptq-asymmetric"
    sevens = {f"{LAYER}.mlp.gate_proj.qzeros": torch.full((2, 24), 0x77777777, dtype=torch.int32)}
    mixed = copy_of(name, tmp_path / "mixed", dynamic={".*gate_proj": {"sym": True}})
    alike = copy_of(name, tmp_path / "alike")
    for folder in (mixed, alike):
        edit_weights(folder, sevens)
    assert logits_of(load(mixed)).equal(logits_of(load(alike)))


def test_a_modules_tensors_in_different_shards(tmp_path):
    folder = copy_of("auto-round-awq", tmp_path)
    tensors = tensors_of(folder)
    files = {name: f"{name.rpartition('.')[2]}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    del tensors
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": files}), encoding="utf-8"
    )
    assert_expected_logits(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("auto-round-gptq", {"dynamic": {"-:.*mlp": {}}}),
        ("auto-round-gptq", {"modules_in_block_to_quantize": [[f"{x}_proj" for x in "qkvo"]]}),
        ("auto-round-own", {"extra_config": {f"{LAYER}.mlp": {"bits": 16}}}),
        ("auto-round-awq", {"modules_to_not_convert": ["mlp", "self_attn.q"]}),
        ("auto-round-fp8-block", {"ignored_layers": [f"{LAYER}.mlp"]}),
        ("llmcompressor-w4a16", {"ignore": ["lm_head", "re:.*mlp", f"{LAYER}.self_attn"]}),
    ],
)
def test_dummy_weights_leave_out_what_the_config_does(tmp_path, name, changes):
    forms = forms_of(load(copy_of(name, tmp_path, **changes), load_format="dummy"))
    assert {name for name in forms if not forms[name]} == {name for name in forms if "mlp" in name}
