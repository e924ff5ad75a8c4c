"""Whole sentences, a good one and a bad one, become texts with answers.

A file's own prefixes are used where it has them, as BLiMP's have. Other sentences are cut before the last word in which
they differ. If that leaves one text, the base is another row's text, which that row shows to prefer the foil. A row for
which any of this would be a guess is left out.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from carrylens.tasks.task import Answers, TextPair

_WORD = re.compile(r"\w+(?:['\N{RIGHT SINGLE QUOTATION MARK}-]\w+)*|\S")
_ONE_PREFIX = ("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad")
_TWO_PREFIXES = ("two_prefix_prefix_bad", "two_prefix_prefix_good", "two_prefix_word")
_UNCUT = "their words have moved, or do not differ one for one after the first, so no place to cut them is certain"
_WITHOUT_A_BASE = (
    "no base would prefer the foil, which takes another row of the same group with the two answers the other way "
    "round, and the same words after them"
)


class _Cut(NamedTuple):
    """A row's texts and answers, and the words that followed the answers."""

    pair: TextPair
    rest: tuple[str, ...] = ()


def are_whole(pairs: Sequence[TextPair]) -> bool:
    """A prompt would break off before its answer, without a mark that ends a sentence."""
    return all(pair.source.rstrip("\"') ").endswith((".", "!", "?")) for pair in pairs)


def as_prompts(pairs: Sequence[TextPair], records: Sequence[Mapping[str, Any]]) -> list[TextPair | str]:
    """Return each row as texts with answers, or else the reason why it is left out."""
    cuts = [_by_its_prefixes(pair, cells) or _cut(pair) for pair, cells in zip(pairs, records, strict=True)]
    bases = _borrowed_bases({cut for cut in cuts if cut and cut.pair.base == cut.pair.source})
    found: list[TextPair | str] = []
    for cut in cuts:
        if cut is None:
            found.append(_UNCUT)
        elif cut.pair.base != cut.pair.source:
            found.append(cut.pair)
        else:
            found.append(replace(cut.pair, base=bases[cut]) if cut in bases else _WITHOUT_A_BASE)
    return found


def _by_its_prefixes(pair: TextPair, cells: Mapping[str, Any]) -> _Cut | None:
    def texts(columns: Sequence[str]) -> list[str]:
        found = [cells.get(column) for column in columns]
        return [cell.strip() for cell in found if isinstance(cell, str) and cell.strip()]

    if len(given := texts(_ONE_PREFIX)) == len(_ONE_PREFIX):
        text, good, bad = given
        return _Cut(replace(pair, base=text, source=text, targets=_as_word(good), foils=_as_word(bad)))
    if len(given := texts(_TWO_PREFIXES)) == len(_TWO_PREFIXES):
        base, source, word = given
        return _Cut(replace(pair, base=base, source=source, targets=_as_word(word)))
    return None


def _as_word(word: str) -> Answers:
    return Answers((f" {word}" if word[0].isalnum() else word,))


def _cut(pair: TextPair) -> _Cut | None:
    bad, good = (list(_WORD.finditer(text)) for text in (pair.base, pair.source))
    if len(bad) != len(good):
        return None
    differing = [at for at in range(len(good)) if bad[at][0] != good[at][0]]
    if not differing or (last := differing[-1]) == 0:
        return None
    only_bad, only_good = ({words[at][0].lower() for at in differing} for words in (bad, good))
    if only_bad & only_good or not (bad[last][0][0].isalnum() and good[last][0][0].isalnum()):
        return None
    bad_end, good_end = bad[last - 1].end(), good[last - 1].end()
    targets = Answers((pair.source[good_end : good[last].end()],))
    foils = Answers((pair.base[bad_end : bad[last].end()],))
    cut = replace(pair, base=pair.base[:bad_end], source=pair.source[:good_end], targets=targets, foils=foils)
    return _Cut(cut, tuple(word[0] for word in good[last + 1 :]))


def _borrowed_bases(alone: set[_Cut]) -> dict[_Cut, str]:
    """Rows lend their texts to each other two by two where they can, so that the task can still be split.

    Two rows that end alike, and want opposite answers, show that it is their texts which decide between those answers.
    """
    kinds: dict[tuple[Any, ...], list[_Cut]] = {}
    for cut in sorted(alone, key=lambda cut: hashlib.sha256(repr(cut).encode()).digest()):
        kinds.setdefault((cut.pair.group, cut.rest, cut.pair.targets, cut.pair.foils), []).append(cut)
    bases: dict[_Cut, str] = {}
    for (group, rest, targets, foils), borrowers in kinds.items():
        texts = {cut.pair.source for cut in borrowers}
        lenders = [cut.pair.source for cut in kinds.get((group, rest, foils, targets), ())]
        if lenders := [text for text in lenders if text not in texts]:
            bases |= {cut: lenders[at % len(lenders)] for at, cut in enumerate(borrowers)}
    return bases
