"""The words that a page explains where it first uses them. A kind of run may add words of its own."""

import re
from collections.abc import Mapping

# Each explanation stands after a pattern for the words that call for it.
WORDS = {
    r"\d\]": "Brackets, and the bars in a chart, are 95% intervals.",
    r"L\d+H\d": "L3H5 is attention head 5 of layer 3, both counted from 0.",
    r"L\d+(N\d|MLP)": "L3MLP is the MLP of layer 3, and L3N7 is one of its neurons.",
    r"L\d+(RES|ATT)": "L3RES is the residual stream that enters layer 3, and L3ATT is what its attention writes.",
    r"L\d+F\d": "L3F7 is feature 7 of the sparse dictionary in layer 3.",
    r"\bpairs\b|\bbase\b|[Pp]atch": "A pair is two nearly equal texts with different answers: the source and the base.",
    r"[Ss]wap": "A swap (an interchange intervention) gives some parts their activations from another text.",
    r"[Pp]atch|\bmoves? \d": "To patch a part is to give it, in the base, its activation from the source (activation "
    "patching). It moves the answer if the source's answer then gains.",
    r"\d points": "Points are percentage points: from a chance of 10% to one of 40% is 30 points.",
    r"whole change|the difference between": "The whole change, or 100%, is what replacing the base by the source does.",
    r"(fresh|test|finding) pairs": "Parts are chosen on finding pairs, and measured on other, fresh test pairs.",
    r"[Ss]ubspace|directions? of": "A subspace is a few fitted directions in one activation.",
    r"\bedges\b": "An edge leads from one part's output to a later part's input. A circuit is a set of edges.",
    r"\bfoil\b": "The target is the source's answer, and the foil is the base's.",
}


class Glossary:
    """The explanations that a page has not given yet."""

    def __init__(self, words: Mapping[str, str]) -> None:
        self._left = dict(words)

    def first_used_in(self, text: str) -> list[str]:
        """Return the explanations that this text is the first to need, in the order of its words."""
        places = {pattern: found.start() for pattern in self._left if (found := re.search(pattern, text))}
        return [self._left.pop(pattern) for pattern in sorted(places, key=places.__getitem__)]
