"""A task's pairs as tokens: each once, and with answers that can be what the user meant."""

import hashlib
import traceback
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from math import log
from operator import itemgetter
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.engine.attaching import require_fitting_dictionaries
from carrylens.engine.core import Engine, Outcome, Tokens
from carrylens.engine.devices import choose_device, is_out_of_memory
from carrylens.engine.loading import Source
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.patching.metrics import METRICS, Metric, of_function
from carrylens.methods.patching.pairs import TokenPair
from carrylens.tasks.task import Answers, OwnMetric, Span, Task, TextPair

# A token's number is doubted if the model ranks so many tokens above it, and finds its own choice so much likelier.
_FAR_DOWN = 100
_MUCH_LIKELIER = log(1000)
# An answer is doubted if the model finds it so much likelier with a space before it.
_LIKELIER_WITH_A_SPACE = log(100)


@dataclass(frozen=True)
class TokenizedTask:
    """A task as one tokenizer sees it.

    `tokens` has a pair for each of the task's, whose `number` is its index there.
    """

    task: Task
    tokens: Sequence[TokenPair]
    encoder: Encoder
    _read: dict[Hashable, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, task: Task, source: Source) -> "TokenizedTask":
        """Tokenize a task. It makes every check that needs no weights."""
        encoder = Encoder(source.tokenizer, source.context, task.bos, adds_special_tokens=not task.complete)
        tokens = token_pairs(task, encoder)
        if callable(task.metric):
            tokens = [replace(pair, targets=(), foils=()) for pair in tokens]
        answered = {token for pair in tokens for answer in pair.targets + pair.foils for token in answer}
        if max(answered, default=0) >= source.config.get_text_config().vocab_size:
            raise CarrylensError(f"An answer has a token that {source.name} lacks. Give the answers as text.")
        return cls(task, tokens, encoder)

    @property
    def metric(self) -> Metric:
        if not callable(own := self.task.metric):
            return METRICS[own]
        return of_function(lambda logits, rows: _scored(own, logits, self.task.columns.iloc[rows]))

    @property
    def first_pair(self) -> dict[str, list[Any]]:
        """Return the tokens of its texts, of each of its answers, and of each span in the base and the source."""
        pair = self.tokens[0]
        pieces = self.encoder.pieces
        spans = {
            f"span {name}": [pieces(pair.base)[base.start : base.stop], pieces(pair.source)[source.start : source.stop]]
            for name, base, source in pair.spans
        }
        return {
            "base": pieces(pair.base),
            "source": pieces(pair.source),
            "target": [pieces(pair.source[-1:] + answer)[1:] for answer in pair.targets],
            "foil": [pieces(pair.base[-1:] + answer)[1:] for answer in pair.foils],
            **spans,
            **({"left_out": list(self.task.left_out)} if self.task.left_out else {}),
        }

    def distinct(self, engine: Engine) -> list[TokenPair]:
        """Return the pairs without repeats, which would only make an interval too narrow."""
        first: dict[Hashable, TokenPair] = {}
        for pair in self.tokens:
            first.setdefault((pair.base, pair.source, pair.spans, self.asked(engine, pair)), pair)
        return list(first.values())

    def checked(self, engine: Engine) -> list[TokenPair]:
        """Return the distinct pairs, unless the model shows that their answers cannot be what the user meant."""
        distinct = self.distinct(engine)
        require_fitting_dictionaries(engine, [pair.source for pair in distinct])
        if not callable(self.task.metric) and self.task.metric != "kl":
            self._check_ids(engine, distinct)
            self._check_spaces(engine, distinct)
        return distinct

    def scores_digest(self, source: Source) -> str:
        """Return a digest of what a user's metric gives for random logits. It is empty for any other metric."""
        if not callable(metric := self.task.metric):
            return ""
        device = choose_device(source.by_name.device) if source.by_name else source.weights().device
        noise = _noise(source.config.get_text_config().vocab_size).to(device)
        rows = (self.task.columns.iloc[[at]] for at in range(len(self.task)))
        scores = {
            f"{score:.4g}" for row in rows for score in torch.as_tensor(_scored(metric, noise.clone(), row)).ravel()
        }
        return hashlib.sha256(repr(sorted(scores)).encode()).hexdigest()[:16]

    def asked(self, engine: Engine, pair: TokenPair) -> str:
        """Return what the metric reads of a pair."""
        if callable(self.task.metric):
            row = self.task.columns.iloc[[pair.number]]
            # It may also read what no column holds, such as a file, so its score of random logits counts too.
            return str((row[self._columns_read(engine)].to_numpy().tolist(), self._score_of_noise(engine, row)))
        foils = pair.foils if self.task.metric == "logit-difference" else ()
        return "" if self.task.metric == "kl" else str((sorted(pair.targets), sorted(foils)))

    def _columns_read(self, engine: Engine) -> list[Hashable]:
        """Return the columns without which a user's metric fails, or changes.

        Others, such as row numbers, hide no repeat.
        """
        if not self._read:
            row = self.task.columns.iloc[:1]
            score = self._score_of_noise(engine, row)
            for name in row:
                try:
                    self._read[name] = self._score_of_noise(engine, row.drop(columns=name)) != score
                except CarrylensError:
                    self._read[name] = True
        return [name for name, is_read in self._read.items() if is_read]

    def _score_of_noise(self, engine: Engine, row: pd.DataFrame) -> str:
        assert callable(self.task.metric)
        found = _scored(self.task.metric, _noise(engine.anatomy.vocabulary).to(engine.model.device, copy=True), row)
        return str(found.tolist() if isinstance(found, Tensor) else found)

    def _check_ids(self, engine: Engine, pairs: Sequence[TokenPair]) -> None:
        """Another tokenizer's numbers, or a year, stand for tokens that this model would never write there."""
        numbered = [pair for pair in pairs if not self.task.pairs[pair.number].targets.texts]

        def is_unlikely(pair: TokenPair, logits: Annotated[Tensor, "vocabulary"]) -> bool:
            best = max(logits[token] for (token,) in pair.targets)
            return bool((logits > best).sum() >= _FAR_DOWN and logits.max() - best > _MUCH_LIKELIER)

        judged = _after_each(engine, numbered, lambda pair: pair.source, is_unlikely)
        if 2 * sum(judged) <= len(judged):
            return
        unlikely = [pair for pair, is_so in zip(numbered, judged, strict=True) if is_so]
        shown = "; ".join(
            f"{self.task.pairs[pair.number].source[-40:]!r} by {self.encoder.after(pair.source, pair.targets[0])!r} "
            f"(token {pair.targets[0][0]})"
            for pair in unlikely[:2]
        )
        raise CarrylensError(
            f"The answers are given as numbers of tokens, and to {engine.name} they mean what it would hardly ever "
            f"write: they follow {shown}. They may be another tokenizer's, or no tokens at all. Give the answers as "
            "text, in the columns target and foil."
        )

    def _check_spaces(self, engine: Engine, pairs: Sequence[TokenPair]) -> None:
        """Most tokenizers keep a word's space in its token, and many files leave that space out."""
        suspects = []
        for pair in pairs:
            own = self.task.pairs[pair.number]
            suspects += self._without_a_space(own.source, own.targets, pair.targets)
            suspects += self._without_a_space(own.base, own.foils, pair.foils)

        def chance(text: str, answer: str) -> tuple[Tokens, int]:
            return self.encoder.encode(text), self.encoder.answer(text, answer)[0]

        cases = [chance(*each) for text, answer in suspects for each in ((text, answer), _respaced(text, answer))]
        found = _after_each(engine, cases, itemgetter(0), lambda case, logits: float(logits.log_softmax(0)[case[1]]))
        judged = [
            spaced - written > _LIKELIER_WITH_A_SPACE for written, spaced in zip(found[::2], found[1::2], strict=True)
        ]
        if 2 * sum(judged) > len(judged):
            text, answer = suspects[judged.index(True)]
            bare, spaced = _respaced(text, answer)
            raise CarrylensError(
                f"The answers seem to lack their leading space: {engine.name} finds {spaced!r} after {bare[-40:]!r} "
                f"over a hundred times as likely as {answer!r} after {text[-40:]!r}. Put one space before each answer, "
                "and none at a text's end. If it is meant as it is, give the tokens' numbers too, as answers_idx and "
                "wrong_answers_idx."
            )

    def _without_a_space(self, text: str, answers: Answers, used: Sequence[Tokens]) -> list[tuple[str, str]]:
        if tuple(used) == tuple((token,) for token in answers.ids):
            return []
        found = []
        for answer in answers.texts:
            bare, spaced = _respaced(text, answer)
            if (bare, spaced) == (text, answer) or not bare or bare[-1].isspace() or answer.isspace():
                continue
            # A space that is a token of its own, or an unknown one, says nothing of the word after it.
            piece = self.encoder.after((), self.encoder.answer(bare, spaced)[:1]).strip()
            if piece and spaced.lstrip().startswith(piece):
                found.append((text, answer))
        return found


def _scored(metric: OwnMetric, logits: Annotated[Tensor, "texts vocabulary"], pairs: pd.DataFrame) -> Any:
    try:
        return metric(logits, pairs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        where = traceback.extract_tb(error.__traceback__)[1:2]
        line = "".join(f", at line {frame.lineno} of {frame.filename}" for frame in where)
        raise CarrylensError(
            f"The metric failed with {error!r}{line}. It is given logits of shape {list(logits.shape)}, and a data "
            f"frame with a row for each and the columns {', '.join(map(str, pairs))}. Mend it to fit those."
        ) from error


def _respaced(text: str, answer: str) -> tuple[str, str]:
    """Return the text and the answer with one space between the two, which belongs to the answer."""
    return text.rstrip(" "), f" {answer.lstrip(' ')}"


@cache
def _noise(vocabulary: int) -> Annotated[Tensor, "1 vocabulary"]:
    return torch.randn(1, vocabulary, generator=torch.Generator().manual_seed(0))


def _after_each(
    engine: Engine, items: Sequence[Any], text: Callable[[Any], Tokens], judge: Callable[[Any, Tensor], Outcome]
) -> list[Outcome]:
    """Each item is judged on the logits that follow its text."""

    def work(batch: list[Any]) -> list[Outcome]:
        run = engine.forward(*engine.split_prefix([text(item) for item in batch], 0))
        return [judge(item, logits) for item, logits in zip(batch, run.logits[:, 0].cpu(), strict=True)]

    def length(item: Any) -> int:
        return len(text(item))

    return engine.budget.within(lambda: engine.in_batches(items, work, length, length))


def token_pairs(task: Task, encoder: Encoder) -> list[TokenPair]:
    if not task.pairs:
        raise CarrylensError("This task has no pairs. Select at least one.")
    return [_token_pair(index, pair, encoder) for index, pair in enumerate(task.pairs)]


def _token_pair(index: int, pair: TextPair, encoder: Encoder) -> TokenPair:
    number = index + 1
    base = encoder.encode(pair.base)
    source = encoder.encode(pair.source)
    if base == source:
        raise CarrylensError(f"In pair {number} the base and the source are the same tokens. Change one of them.")
    targets = _answer_tokens(pair.source, pair.targets, encoder)
    foils = _answer_tokens(pair.base, pair.foils, encoder)
    if targets and set(targets) == set(foils):
        raise CarrylensError(f"In pair {number} the target and the foil are the same tokens. Change one of them.")
    spans = tuple(
        Span(name, encoder.covering(pair.base, in_base), encoder.covering(pair.source, in_source))
        for name, in_base, in_source in pair.spans
    )
    for one, other in combinations(spans, 2):
        if set(one.base) & set(other.base) or set(one.source) & set(other.source):
            raise CarrylensError(
                f"In pair {number} the spans {one.name} and {other.name} share a token. Shorten one, or leave it out."
            )
    return TokenPair(base, source, targets, foils, index, spans, pair.places)


def _answer_tokens(text: str, answers: Answers, encoder: Encoder) -> tuple[Tokens, ...]:
    """Numbers that spell the texts are this tokenizer's, and also tell which answers start with a space."""
    by_number = tuple((token,) for token in answers.ids)
    known = [token for token in by_number if token[0] < len(encoder.tokenizer)]
    spelled = {encoder.after((), token).strip() for token in known}
    if not answers.texts or (by_number and spelled == {answer.strip() for answer in answers.texts}):
        return by_number
    return tuple(dict.fromkeys(encoder.answer(text, answer) for answer in answers.texts))
