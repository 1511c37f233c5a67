"""What a prompt may be, and the reasons why a request could never run."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from minillm.sampling_params import SamplingParams
from minillm.text.tokenizer import Tokenizer
from minillm.validation import refuse

Prompt = str | Sequence[int] | Mapping[str, Any]


def read_prompt(prompt: Prompt, tokenizer: Tokenizer | None) -> tuple[str | None, list[int]]:
    """A prompt's text, if it has any, and its token ids. Given ids are used as they are."""
    if isinstance(prompt, str):
        prompt = {"prompt": prompt}
    elif not isinstance(prompt, Mapping):
        prompt = {"prompt_token_ids": prompt}
    if not prompt or prompt.keys() - {"prompt", "prompt_token_ids"}:
        refuse("the keys of a prompt", "'prompt' or 'prompt_token_ids'", list(prompt))
    text, token_ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if isinstance(text, str) and token_ids is None:
        if tokenizer is None:
            raise ValueError("with skip_tokenizer_init=True, a prompt must be token ids")
        return text, tokenizer.encode(text) if text else []
    if not isinstance(token_ids, list | tuple | range):
        refuse("a prompt", "a string or a list of token ids", token_ids)
    kinds = set(map(type, token_ids))
    if bool in kinds or not all(issubclass(kind, Integral) for kind in kinds):
        refuse("prompt_token_ids", "integers", token_ids)
    return text, list(token_ids if kinds == {int} else map(int, token_ids))


def check_runnable(
    token_ids: list[int], params: SamplingParams, vocab_size: int, max_model_len: int
) -> None:
    if not token_ids:
        raise ValueError("the prompt is empty")
    for name, ids in (("prompt_token_ids", token_ids), ("stop_token_ids", params.stop_token_ids)):
        for token_id in (min(ids), max(ids)) if ids else ():
            if not 0 <= token_id < vocab_size:
                raise ValueError(
                    f"{name} has id {token_id}, outside the vocabulary (0 to {vocab_size - 1})"
                )
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocab_size:
            refuse(name, f"at most the vocabulary's size, {vocab_size}", getattr(params, name))
    if len(token_ids) + (params.max_tokens != 0) > max_model_len:
        raise ValueError(
            f"the prompt has {len(token_ids)} tokens, which leaves no room for a new one "
            f"within max_model_len={max_model_len}"
        )
