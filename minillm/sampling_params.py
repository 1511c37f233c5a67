"""How one request is sampled, and when it stops."""

from dataclasses import dataclass

from minillm.validation import check_bool, check_int, check_number, refuse, use_plain_numbers


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """vLLM's names and defaults. docs/sampling.md gives the exact meaning of each."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    max_tokens: int | None = 16
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        use_plain_numbers(self)
        check_int("n", self.n, 1)
        # The outer limits of temperature and repetition_penalty keep float32 scores finite.
        check_number("temperature", self.temperature, 0, 1e6)
        check_int("top_k", self.top_k, -1)
        check_number("top_p", self.top_p, 0, 1, open_low=True)
        check_number("min_p", self.min_p, 0, 1)
        check_int("seed", self.seed, optional=True)
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_int("max_tokens", self.max_tokens, 0, optional=True)
        check_int("logprobs", self.logprobs, 0, optional=True)
        check_int("prompt_logprobs", self.prompt_logprobs, 0, optional=True)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens"):
            check_bool(name, getattr(self, name))
        if self.max_tokens == 0 and (self.prompt_logprobs is None or self.n > 1):
            refuse("max_tokens", "at least 1, except to score a text (prompt_logprobs, n=1)", 0)
        self._check_stops()

    def _check_stops(self) -> None:
        if not isinstance(self.stop, str | list | tuple | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            refuse("stop", "a non-empty string or a list of them", self.stop)
        if self.stop_strings and not self.detokenize:
            raise ValueError("stop strings are found in the text, so stop needs detokenize=True")
        if not isinstance(self.stop_token_ids, list | tuple | set | None):
            refuse("stop_token_ids", "a list of token ids", self.stop_token_ids)
        for token_id in self.stop_token_ids or ():
            check_int("each of stop_token_ids", token_id, 0)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    @property
    def has_penalty(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)
