"""The bodies of requests. Types are checked here, and the ranges of values by SamplingParams."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from minillm.server.errors import ApiError
from minillm.server.limits import MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOPS

# Features that we lack, each with the values that ask for none of it. Some clients always send one.
TURNED_OFF: dict[str, list[Any]] = {
    "annotations": [[]],
    "best_of": [1],
    "functions": [[]],
    "logit_bias": [{}],
    "metadata": [{}],
    "min_tokens": [0],
    "modalities": [["text"]],
    "parallel_tool_calls": [False],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],  # with no tools, there is none to choose
    "tools": [[]],
}

Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v not in (None, *TURNED_OFF.get(k, ()))}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as invalid:
            error = invalid.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in error["loc"])
        param = path[1:100] or None
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
        raise ApiError(400, f"{param or 'the body'}: {error['msg']}", param)


class StreamOptions(Schema):
    include_usage: bool = False


class Sampling(Schema):
    """These go to SamplingParams as they are, and one that is not given keeps its default."""

    n: int | None = Field(None, le=MAX_CHOICES)
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    stop: list[Stop] | None = Field(None, max_length=MAX_STOPS)
    stop_token_ids: list[int] | None = Field(None, max_length=MAX_STOPS)
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Body(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    user: str | None = None  # a label, which by OpenAI's definition changes no answer


class CompletionBody(Body):
    prompt: Any  # a string, token ids, or a list of either: the engine's own check names the fault
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: NumLogprobs | None = None


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] = Field(fail_fast=True)

    @field_validator("content", mode="before")
    @classmethod
    def a_string_is_one_part(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class TemplateOptions(Schema):
    """Named one by one: among transformers' keywords is one that replaces the template."""

    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: NumLogprobs | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
