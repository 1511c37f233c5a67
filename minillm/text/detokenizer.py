"""Turning tokens into text one at a time."""

from minillm.text.tokenizer import Tokenizer

BROKEN = "\ufffd"  # what bytes decode to while they are not a whole character
CHARACTER_TOKENS = 4  # a character has at most this many bytes, and so tokens
MAX_WINDOW = 16


class Detokenizer:
    """Decodes a short window of recent tokens and returns the part that is new.

    A token cannot be decoded alone: it may be part of a character, and whether it starts with
    a space may depend on what precedes it. Decoding everything each time would be quadratic.
    The tokenizers library has a `DecodeStream`, but it cannot be flushed, so it would lose an
    unfinished last character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self.decode = tokenizer.decode
        self.skipped = tokenizer.special_ids if skip_special_tokens else set()
        self.window = prompt[-CHARACTER_TOKENS:]
        while BROKEN in self.decode(self.window):
            del self.window[0]
        self.num_shown = len(self.decode(self.window))  # characters of the window's text
        self.num_context = len(self.window)  # leading tokens that are there only as context

    def add(self, token_id: int) -> str:
        if token_id in self.skipped:
            return ""
        self.window.append(token_id)
        text = self.decode(self.window)
        if not text.endswith(BROKEN):
            return self._slide(text, num_held=0, keep=len(self.window) - self.num_context)
        if len(self.window) > MAX_WINDOW:  # a run of invalid bytes: only its end can still mend
            return self._slide(text, num_held=1, keep=CHARACTER_TOKENS)
        new = text.rstrip(BROKEN)[self.num_shown :]
        self.num_shown += len(new)
        return new

    def flush(self) -> str:
        """What was held back, now that no token will complete it."""
        return self.decode(self.window)[self.num_shown :]

    def _slide(self, text: str, num_held: int, keep: int) -> str:
        new = text[self.num_shown : len(text) - num_held]
        self.window = self.window[-keep:]
        self.num_context = 0 if num_held else len(self.window)
        self.num_shown = len(self.decode(self.window)) - num_held
        return new
