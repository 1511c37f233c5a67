"""The front door: vLLM's offline API, on top of the engine."""

import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import count
from numbers import Integral
from typing import Any, Self

import torch

from minillm.assemble import assemble
from minillm.engine.engine import Engine
from minillm.engine.prompts import Prompt
from minillm.options import Options
from minillm.outputs import RequestOutput, Stats, StepOutput
from minillm.progress import progress_bar
from minillm.sampling_params import SamplingParams
from minillm.text.tokenizer import Conversation
from minillm.validation import refuse

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model, given by its Hugging Face name or its folder, ready to generate.

    The options are the fields of `minillm.options.Options`, which docs/api.md explains.
    Use one LLM from one thread at a time.
    """

    _engine: Engine | None = None

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = assemble(model, Options.parse(options))
        self._request_ids = map(str, count())
        self._inboxes: dict[str, deque[StepOutput]] = {}  # open streams may take turns to step

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("this LLM is closed")
        return self._engine

    @property
    def stats(self) -> Stats:
        return self.engine.stats

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. A prompt is a string or token ids."""
        batch: Any = prompts
        if not isinstance(batch, list | tuple) or (batch and isinstance(batch[0], Integral)):
            batch = [batch]
        results: dict[int, RequestOutput] = {}
        with (
            closing(self._run(batch, sampling_params)) as outputs,
            progress_bar(total=len(batch), unit="prompt", disable=not use_tqdm) as bar,
        ):
            num_tokens = 0
            for output in outputs:
                num_tokens += len(output.token_ids)
                if output.finish_reason and output.result.finished:
                    results[int(output.request_id)] = output.result
                if use_tqdm and (output.finish_reason or num_tokens % 16 == 0):
                    rate = num_tokens / max(bar.format_dict["elapsed"], 1e-9)
                    bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
                    bar.update(len(results) - bar.n)
        return [results[key] for key in sorted(results)]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """The assistant's next turn, for one conversation or for each of several."""
        batch: Any = messages
        if not (isinstance(batch, list | tuple) and batch and isinstance(batch[0], list | tuple)):
            batch = [batch]
        prompts = [self._chat_prompt(each, **chat_template_kwargs or {}) for each in batch]
        return self.generate(prompts, sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None
    ) -> Iterator[str]:
        """The text for one prompt or conversation, as it is made. Leaving early aborts it."""
        given: Any = prompt
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            given = self._chat_prompt(given)
        params = SamplingParams() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams) or params.n != 1 or not params.detokenize:
            raise ValueError("stream gives one text: pass SamplingParams with n=1, detokenize=True")
        self.get_tokenizer()
        return self._pieces(given, params)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loaded it."""
        if self.engine.tokenizer is None:
            raise ValueError("this needs a tokenizer, but skip_tokenizer_init=True")
        return self.engine.tokenizer.hf

    def close(self) -> None:
        """Give the memory back. Dropping the last reference does the same."""
        if self._engine is not None:
            self._engine.close()
        self._let_go()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if torch is not None:  # which it may be while Python exits
            self._let_go()  # without closing an engine that someone still uses

    def _let_go(self) -> None:
        on_gpu = self._engine is not None and self._engine.runner.is_gpu
        self._engine = None
        if on_gpu:
            torch.cuda.empty_cache()

    def _pieces(self, prompt: Prompt, params: SamplingParams) -> Iterator[str]:
        with closing(self._run([prompt], params)) as outputs:
            yield from (output.text for output in outputs if output.text)

    def _chat_prompt(self, messages: Conversation, **template_options: Any) -> Prompt:
        self.get_tokenizer()
        assert self.engine.tokenizer is not None
        return self.engine.tokenizer.chat_prompt(messages, **template_options)

    def _run(self, prompts: Sequence[Prompt], params: Params) -> Generator[StepOutput, None, None]:
        """Add requests and step until they end. However this is left, none stays behind."""
        each: Any = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            refuse("sampling_params", f"one, or one for each of {len(prompts)} prompts", len(each))
        self._refuse_other_requests()
        request_ids = [next(self._request_ids) for _ in prompts]
        inbox: deque[StepOutput] = deque()
        try:
            self._inboxes |= dict.fromkeys(request_ids, inbox)
            for index, request_id in enumerate(request_ids):
                try:
                    self.engine.add_request(request_id, prompts[index], each[index])
                except ValueError as error:
                    raise ValueError(f"prompt {index}: {error}") from None
            num_open = sum((one.n if one else 1) for one in each)
            while num_open:
                if not inbox and not self.engine.has_unfinished_requests():
                    raise RuntimeError("the request was dropped: it was aborted, or a step failed")
                for output in () if inbox else self.engine.step()[1]:
                    self._inboxes[output.request_id].append(output)
                while inbox:
                    output = inbox.popleft()
                    num_open -= output.finish_reason is not None
                    yield output
                if len(prompts) == 1:  # a stream's reader may have added a request meanwhile
                    self._refuse_other_requests()
        finally:
            self._withdraw(request_ids)

    def _refuse_other_requests(self) -> None:
        """Stepping on would swallow their outputs."""
        if self.engine.request_ids - self._inboxes.keys():
            raise RuntimeError("finish or abort the requests from engine.add_request first")

    def _withdraw(self, request_ids: list[str]) -> None:
        engine = self._engine
        try:
            for request_id in request_ids:
                if engine is not None:
                    engine.abort(request_id)
                self._inboxes.pop(request_id, None)
        except BaseException:  # a second Ctrl-C
            if engine is not None:
                engine.reset()
            raise
