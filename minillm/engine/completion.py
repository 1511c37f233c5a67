"""From sampled tokens to a result: stops, text and logprobs."""

from minillm.engine.interfaces import ChunkResult
from minillm.engine.request import Request
from minillm.outputs import RequestOutput, StepOutput, TopLogprobs
from minillm.text.detokenizer import Detokenizer
from minillm.text.special_stops import SpecialStops
from minillm.text.stop_strings import StopStrings
from minillm.text.tokenizer import Tokenizer

NOT_FINITE = (
    "the model's logits are NaN or infinite: an activation overflowed, or a weight or a swapped "
    "op is broken. In float16, try dtype='bfloat16' or 'float32'"
)


class Completion:
    """Follows one sample, and keeps its part of `result` up to date."""

    def __init__(
        self, request: Request, result: RequestOutput, tokenizer: Tokenizer | None, eos: set[int]
    ) -> None:
        params = request.params
        self.request = request
        self.result = result
        self.output = result.outputs[request.index]
        # From a token that ends the sample to its stop_reason.
        self.stop_ids: dict[int, int | None] = {} if params.ignore_eos else dict.fromkeys(eos)
        for token_id in params.stop_token_ids or ():
            self.stop_ids.setdefault(token_id, token_id)
        shows_stop = params.include_stop_str_in_output
        self.stop_strings = StopStrings(params.stop_strings, shows_stop)
        self.tokenizer = tokenizer if params.detokenize else None
        self.detokenizer: Detokenizer | None = None
        if self.tokenizer:
            skip = params.skip_special_tokens
            self.detokenizer = Detokenizer(self.tokenizer, request.token_ids, skip)
            special = self.tokenizer.special_tokens_in(params.stop_strings) if params.stop else {}
            if special and skip:  # a stop spells a special token, which the text leaves out
                self.stop_strings = SpecialStops(params.stop_strings, shows_stop, special)
                self.detokenizer.stand_ins = self.stop_strings.stand_ins

    def add(self, new: ChunkResult) -> StepOutput | None:
        """Take what a step computed. None if there is nothing to report yet."""
        if not new.is_finite:
            return self.finish("error", NOT_FINITE)
        if new.prompt_logprobs:
            scored = self.result.prompt_logprobs
            assert scored is not None
            scored += self._with_text(new.prompt_logprobs)
            if self.request.params.max_tokens == 0 and len(scored) == self.request.prompt_len:
                return self.finish("length")
        if not new.token_ids:
            return None
        return self._add_tokens(new.token_ids, new.logprobs)

    def finish(self, finish_reason: str, stop_reason: str | None = None) -> StepOutput:
        """End the sample without a further token."""
        self.output.finish_reason = finish_reason
        self.output.stop_reason = stop_reason
        return self._add_tokens([], None if self.output.logprobs is None else [])

    def _add_tokens(self, token_ids: list[int], logprobs: list[TopLogprobs] | None) -> StepOutput:
        """Take a step's tokens, up to the one that ends the sample."""
        output = self.output
        text = ""
        num_before = len(output.token_ids)
        for token_id in token_ids:
            text += self._add_token(token_id)
            if output.finish_reason:
                token_ids = output.token_ids[num_before:]
                break
        output.text += text
        if logprobs is not None and output.logprobs is not None:
            logprobs = self._with_text(logprobs[: len(token_ids)])
            output.logprobs += logprobs
        return StepOutput(
            self.request.request_id,
            output.index,
            token_ids,
            text,
            logprobs,
            output.finish_reason,
            self.result,
        )

    def _add_token(self, token_id: int) -> str:
        """Returns the text that is now safe to show."""
        request = self.request
        output = self.output
        params = request.params
        if request.constraint is not None:
            failure = request.constraint.accept(token_id)
            if failure is not None:
                output.finish_reason = "error"
                output.stop_reason = failure
                return ""
        request.token_ids.append(token_id)
        output.token_ids.append(token_id)
        is_stop = token_id in self.stop_ids
        if is_stop:
            output.finish_reason = "stop"
            output.stop_reason = self.stop_ids[token_id]
        elif len(request.token_ids) >= request.max_len:
            output.finish_reason = "length"
        if self.detokenizer is None:
            return ""
        is_shown = not is_stop or params.include_stop_str_in_output
        text = self.detokenizer.add(token_id) if is_shown else ""
        if output.finish_reason:
            text += self.detokenizer.flush()
        may_stop = len(output.token_ids) > params.min_tokens
        text, stop = self.stop_strings.scan(text, output.finish_reason is not None, may_stop)
        if stop is not None:
            output.finish_reason = "stop"
            output.stop_reason = stop
        return text

    def _with_text(self, positions: list[TopLogprobs]) -> list[TopLogprobs]:
        if self.tokenizer:
            token_text = self.tokenizer.token_text
            for position in positions:
                for token_id, entry in position.items():
                    entry.decoded_token = token_text(token_id)
        return positions
