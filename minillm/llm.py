"""The front door: vLLM's offline API, on top of the engine."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self

import torch

from minillm.build import build
from minillm.collector import only_young_collections
from minillm.describe import describe
from minillm.engine.engine import Engine, EngineBusy
from minillm.engine.prompts import Prompt
from minillm.inboxes import Inboxes
from minillm.inert import INERT_ARGUMENTS, INERT_RESET, INERT_SLEEP, check_only_inert
from minillm.model.weights import NamedWeights
from minillm.options import Options
from minillm.outputs import RequestOutput, Stats, StepOutput
from minillm.progress import progress_bar, with_progress
from minillm.runner.runner import Runner
from minillm.sampling_params import SamplingParams
from minillm.text.chat import Conversation, chat_prompt
from minillm.text.tokenizer import Tokenizer
from minillm.validation import check_choice, check_strings, refuse

Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]  # a function makes the bar


class LLM:
    """A model, given by its Hugging Face name or its folder, ready to generate.

    The options are the fields of `minillm.options.Options`, which docs/api.md explains.
    """

    _inboxes: Inboxes | None = None  # None once it is closed

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        parsed = Options.parse(options)
        if parsed.tensor_parallel_size == 1:
            built = build(model, parsed)
        else:
            from minillm.parallel.start import build_in_parallel

            built = build_in_parallel(model, parsed)
        self._settings = built.settings
        self._memory_account = built.memory_account
        self._inboxes = Inboxes(built.engine)

    @property
    def engine(self) -> Engine[Runner]:
        return self._open_inboxes().engine

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        **inert: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt is a string or token ids."""
        check_only_inert("generate", inert, INERT_ARGUMENTS)
        given = as_prompts(prompts)
        params = params_for_each(sampling_params, len(given))
        inboxes = self._open_inboxes()
        # Each output is what one step added to one sample. Asking for the next steps the engine.
        with only_young_collections(), closing(inboxes.outputs(given, params)) as outputs:
            if not use_tqdm:
                return results_of(outputs)
            make_bar = use_tqdm if callable(use_tqdm) else progress_bar
            with closing(with_progress(outputs, len(given), make_bar)) as counted:
                return results_of(counted)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        tools: Sequence[Any] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **inert: Any,
    ) -> list[RequestOutput]:
        """The assistant's next turn, for one conversation or for each of several."""
        check_only_inert("chat", inert, INERT_ARGUMENTS)
        chats: Any = messages
        if not begins_with(chats, list | tuple):
            chats = [chats]
        prompts = [
            self._chat_prompt(
                chat,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                template_options=chat_template_kwargs,
            )
            for chat in chats
        ]
        return self.generate(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """The text for one prompt or conversation, as it is made. Leaving early aborts it."""
        given: Any = prompt
        if begins_with(given, Mapping):
            given = self._chat_prompt(given)
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams) or params.n != 1 or not params.detokenize:
            raise ValueError("stream gives one text: pass SamplingParams with n=1, detokenize=True")
        self._tokenizer()  # so that the lack of one is an error now, and not at the first piece
        return self._pieces(given, params)

    def load_weights(self, weights: NamedWeights) -> None:
        """Replace all or some weights, given under transformers' names, in place."""
        from minillm.training.updates import load_weights

        load_weights(self.engine, weights)

    def sleep(self, level: int = 1, **inert: Any) -> None:
        """Give back the memory of the KV cache and the graphs. At either level the weights stay."""
        from minillm.training.sleep import sleep

        check_only_inert("sleep", inert, INERT_SLEEP)
        if level not in (1, 2):
            refuse("level", "1 or 2", level)
        sleep(self.engine)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take that memory again. The weights never left, so their tag alone does nothing."""
        from minillm.training.sleep import wake_up

        tags = tags or ["kv_cache"]
        check_strings("tags", tags)
        for tag in tags:
            check_choice("each of tags", tag, ["weights", "kv_cache"])
        if "kv_cache" in tags:
            wake_up(self.engine)

    def reset_prefix_cache(self, **inert: Any) -> bool:
        """Forget every cached prefix. As in vLLM, unfinished requests prevent it: then False."""
        check_only_inert("reset_prefix_cache", inert, INERT_RESET)
        try:
            self.engine.while_idle("reset_prefix_cache")
        except EngineBusy:
            return False
        return True

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loaded it."""
        return self._tokenizer().hf

    def describe(self) -> str:
        """What the engine runs on, and why: its kernels, products, graphs and sizes."""
        return describe(self.engine, self._settings, self._memory_account)

    def close(self) -> None:
        """Give the memory back. Dropping the last reference does the same."""
        if self._inboxes is not None:
            self.engine.close()
        self._let_go()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if torch is not None:  # while Python exits, it may be None
            self._let_go()  # without closing an engine that someone still uses

    def _let_go(self) -> None:
        on_gpu = self._inboxes is not None and self.engine.runner.is_gpu
        self._inboxes = None
        if on_gpu:
            torch.cuda.empty_cache()

    def _open_inboxes(self) -> Inboxes:
        if self._inboxes is None:
            raise RuntimeError("this LLM is closed")
        return self._inboxes

    def _tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise ValueError("this needs a tokenizer, but skip_tokenizer_init=True")
        return self.engine.tokenizer

    def _chat_prompt(self, messages: Conversation, **options: Any) -> Prompt:
        return chat_prompt(self._tokenizer(), messages, self.engine.limits.max_model_len, **options)

    def _pieces(self, prompt: Prompt, params: SamplingParams) -> Iterator[str]:
        with closing(self._open_inboxes().outputs([prompt], [params])) as outputs:
            for output in outputs:
                if output.text:
                    yield output.text


def as_prompts(given: Any) -> Sequence[Prompt]:
    """A list is several prompts, unless it is the token ids of one."""
    is_several = isinstance(given, list | tuple) and not begins_with(given, Integral)
    return given if is_several else [given]


def params_for_each(given: Any, num_prompts: int) -> Sequence[SamplingParams | None]:
    if not isinstance(given, list | tuple):
        return [given] * num_prompts
    if len(given) != num_prompts:
        refuse("sampling_params", f"one, or one for each of {num_prompts} prompts", len(given))
    return given


def begins_with(value: Any, kind: Any) -> bool:
    """Whether it is a list whose first item is of this type."""
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], kind)


def results_of(outputs: Iterable[StepOutput]) -> list[RequestOutput]:
    """In the order of the prompts, whose request ids count up."""
    results = {}
    for output in outputs:
        if output.finish_reason:
            results[int(output.request_id)] = output.result
    return [results[request_id] for request_id in sorted(results)]
