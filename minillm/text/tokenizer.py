"""The checkpoint's tokenizer and chat template, through transformers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minillm.model.files import in_plain_utf8, read_json
from minillm.validation import refuse

Conversation = Sequence[Mapping[str, Any]]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / f).exists() for f in ("tokenizer.json", "vocab.json", "tokenizer.model"))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer  # slow to import, and not every engine needs it

        # Given no vocabulary, transformers builds an empty tokenizer without complaint.
        if not has_tokenizer(folder):
            raise FileNotFoundError(
                f"{folder} has no tokenizer.json. To work with token ids alone, "
                "pass skip_tokenizer_init=True"
            )
        for name in ("tokenizer_config.json", "special_tokens_map.json"):
            if (folder / name).exists():
                read_json(folder / name)  # whose error, unlike transformers', names the file
        try:
            with in_plain_utf8(folder) as readable:
                self.hf = AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
            self._backend = self.hf.backend_tokenizer  # decodes several times as fast as `hf`
            self._anchor = self.encode("a", add_special_tokens=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ValueError(f"cannot read the tokenizer in {folder}: {error}") from error
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token_id for token_id, token in added.items() if token.special}
        self.eos_ids = {self.hf.eos_token_id} - {None}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: {error}") from None
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_text(self, token_id: int) -> str:
        """One token as it reads in mid-text. Alone, SentencePiece would drop its leading space."""
        return self.decode([*self._anchor, token_id])[len(self.decode(self._anchor)) :]

    def chat_prompt(self, messages: Conversation, **template_options: Any) -> dict[str, Any]:
        """The prompt that asks for the assistant's next turn."""
        from jinja2 import TemplateError

        if not self.hf.chat_template:
            raise ValueError("this model has no chat template: use generate, or an instruct model")
        if not isinstance(messages, list | tuple) or not messages:
            refuse("messages", "a non-empty list of messages", messages)
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                refuse("each of messages", "a dict with strings for 'role' and 'content'", message)
        try:
            text = self.hf.apply_chat_template(
                list(messages),
                **{"add_generation_prompt": True, **template_options, "tokenize": False},
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from error
        # The template has already written whatever special tokens it wants, BOS included.
        return {"prompt": text, "prompt_token_ids": self.encode(text, add_special_tokens=False)}
