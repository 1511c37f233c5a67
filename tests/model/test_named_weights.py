"""Each of a checkpoint's names leads to its place in the decoder."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from minillm.course import Reference, tiny_model
from minillm.model.families import FAMILIES
from tests.helpers import assert_baseline, generate, greedy, ids, make_llm

WIDE = {"hidden_size": 256, "intermediate_size": 256}  # so that a CPU packs the matrices


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_writing_another_checkpoint_by_name_gives_its_tokens(family, tied):
    first = tiny_model(family, **WIDE, tie_word_embeddings=tied)
    second = tiny_model(family, seed=1, **WIDE, tie_word_embeddings=tied)
    llm = make_llm(first, enable_prefix_caching=False)
    before = generate(llm, ids(9), greedy())
    named_weights = llm.engine.runner.model.named_weights
    tensors = load_file(second / "model.safetensors")
    assert tensors.keys() | {"lm_head.weight"} == named_weights.keys()
    with torch.inference_mode():
        for name, tensor in tensors.items():
            for place in named_weights[name]:
                place.copy_(tensor)
    after = generate(llm, ids(9), greedy())
    assert_baseline(Reference(second), after, greedy())
    assert after[0].outputs[0].token_ids != before[0].outputs[0].token_ids


def with_one_weight(value, name, folder):
    shutil.copytree(tiny_model(), folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    tensors[name].view(-1)[7] = value
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(value, name, tmp_path):
    with pytest.raises(ValueError, match=f"NaN or infinity in {name}"):
        make_llm(with_one_weight(value, name, tmp_path))


def test_a_weight_that_overflows_the_dtype_is_named(tmp_path):
    folder = with_one_weight(1e6, "model.norm.weight", tmp_path)
    with pytest.raises(ValueError, match=r"model\.norm\.weight has numbers too large for .*16"):
        make_llm(folder, dtype="float16")
