"""The words that a page explains where it first uses them. A kind of run may add words of its own."""

import re
from collections.abc import Mapping

# Each explanation stands after a pattern for the words that call for it, and after those that it builds on.
WORDS = {
    r"\d\]": "Brackets, and the bars in a chart, are 95% intervals.",
    r"L\d+H\d": "A head is named by its layer and its number, both from 0: L1H0 is the first head of the second layer.",
    r"L\d+(N\d|MLP)": "L3MLP is the MLP of layer 3, and L3N7 is one of its neurons.",
    r"L\d+(RES|ATT)": "L3RES is the residual stream that enters layer 3, and L3ATT is what its attention writes.",
    r"L\d+F\d": "L3F7 is feature 7 of the sparse dictionary in layer 3.",
    r"\bpairs\b|\bbase\b|[Pp]atch": "A pair is two nearly equal texts with different answers: the source and the base.",
    r"[Ss]wap": "A swap (an interchange intervention) gives some parts their activations from another text.",
    r"[Pp]atch|\bmoves? \d": "To patch a part is to run the base, but give that part its activation from the source "
    "(activation patching).",
    r"\d points": "Points are percentage points: from a chance of 10% to one of 40% is 30 points.",
    r"whole change|the difference between": "A share is of the whole change in the metric from the "
    "base to the source, and can pass 100%.",
    r"(fresh|test|finding) pairs": "Parts are chosen on one set (the finding pairs), and tested on another.",
    r"[Ss]ubspace|directions? of": "A subspace is a few fitted directions in one activation.",
    r"\bedges\b": "An edge leads from one part's output to a later part's input. A circuit is a set of edges.",
    r"\bfoil\b": "The target is the source's answer, and the foil is the base's.",
}


class Glossary:
    """The explanations that a page has not given yet."""

    def __init__(self, words: Mapping[str, str]) -> None:
        self._left = dict(words)

    def first_used_in(self, text: str) -> list[str]:
        """Return the explanations that this text is the first to need."""
        return [self._left.pop(pattern) for pattern in list(self._left) if re.search(pattern, text)]
