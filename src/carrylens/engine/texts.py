"""A user's texts as tokens, taken as they are written. No torch."""

from dataclasses import dataclass
from typing import Any

from carrylens.errors import CarrylensError


@dataclass(frozen=True)
class Encoder:
    """Texts get the special tokens that the tokenizer adds by itself, and with `bos` a start token if it adds none."""

    tokenizer: Any
    context: int | None
    bos: bool = False
    adds_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.bos and self.tokenizer.bos_token_id is None:
            raise CarrylensError("This tokenizer has no start token. Leave out --bos.")

    def encode(self, text: str, room: int = 0) -> tuple[int, ...]:
        """Return a text's tokens. It must leave `room` for so many more tokens."""
        if not isinstance(text, str):
            raise CarrylensError(f"This call takes one text, and not {text!r:.60}. Give each text by itself.")
        tokens = list(self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens, verbose=False))
        start = self.tokenizer.bos_token_id
        # A chat template writes its own start token. An end token that the tokenizer appends would close the text.
        if tokens[:2] == [start] * 2 and not text.startswith(2 * self.tokenizer.bos_token):
            del tokens[0]
        if tokens[-1:] == [self.tokenizer.eos_token_id] and text and not text.endswith(self.tokenizer.eos_token):
            del tokens[-1]
        if self.bos and tokens[:1] != [start]:
            tokens.insert(0, start)
        if not tokens:
            raise CarrylensError("A text is empty, so the model has nothing to read. Leave it out.")
        if self.context is not None and len(tokens) + room > self.context:
            raise CarrylensError(
                f"{text[:40]!r} needs {len(tokens) + room} tokens, and the model's context holds {self.context}. Use "
                "a shorter text."
            )
        return tuple(tokens)

    def answer(self, text: str, answer: str) -> tuple[int, ...]:
        """Return the tokens with which `answer` goes on from `text`.

        Alone, some tokenizers would put a space before it.
        """
        before = self.encode(text)
        whole = self.encode(text + answer)
        if whole[: len(before)] == before and len(whole) > len(before):
            return whole[len(before) :]
        # Joined, the two would merge; the model, which has read the text already, has to write the answer by itself.
        if not (alone := tuple(self.tokenizer.encode(answer, add_special_tokens=False))):
            raise CarrylensError(f"An answer to {text[:40]!r} is empty. Give it, with its leading space.")
        # Some tokenizers put a space before a text that stands alone, and none before one that follows a line break.
        line_break, after_it = (self.tokenizer.encode(each, add_special_tokens=False) for each in ("\n", f"\n{answer}"))
        for tokens in (alone, tuple(after_it[len(line_break) :])):
            if tokens and _spaces_before(self.after(before, tokens)) == _spaces_before(answer):
                return tokens
        if answer[0].isspace():
            # A tokenizer that drops all spaces has only one way to write it.
            return alone
        raise CarrylensError(
            f"This tokenizer cannot write {answer!r} after {text[-40:]!r} without a space between them. End the text "
            "before its last word, and give that whole word as the answer."
        )

    def covering(self, text: str, characters: range) -> range:
        """Return the positions of the tokens that hold these characters."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise CarrylensError("This tokenizer cannot say where its tokens are in a text. Leave out --spans.")
        offsets = found["offset_mapping"]
        added = len(self.encode(text)) - len(offsets)
        inside = [
            at for at, (start, end) in enumerate(offsets, added) if start < characters.stop and characters.start < end
        ]
        return range(inside[0], inside[-1] + 1) if inside else range(0)

    def pieces(self, tokens: tuple[int, ...]) -> list[str]:
        """Return each token as text, with the space that a tokenizer would drop from one that it decodes alone."""
        return [self.after(tokens[max(0, at - 1) : at], tokens[at : at + 1]) for at in range(len(tokens))]

    def after(self, before: tuple[int, ...], tokens: tuple[int, ...]) -> str:
        """Return the text that `tokens` add to those `before`."""
        start, whole, alone = (
            self.tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (before, before + tokens, tokens)
        )
        return whole[len(start) :] if whole.startswith(start) else alone


def _spaces_before(text: str) -> int:
    return len(text) - len(text.lstrip(" "))
