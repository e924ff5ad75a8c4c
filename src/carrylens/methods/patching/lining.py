"""Lining a source's tokens up with its base's. No torch.

Spans are matched by name, and the stretches between them by their order. A stretch is matched by its common start,
and then from its last token, where a word of several tokens is complete. The last tokens of the texts always match.
"""

from collections.abc import Sequence

from carrylens.batching import shared_length
from carrylens.tasks.task import Span

Tokens = tuple[int, ...]
# For each of the base's positions, the source's, if it has one.
Counterparts = tuple[int | None, ...]


def lined_up(base: Tokens, source: Tokens, spans: Sequence[Span] = ()) -> Counterparts:
    shared = [span for span in spans if span.base and span.source]
    gaps = zip(
        _between([span.base for span in shared], len(base)),
        _between([span.source for span in shared], len(source)),
        strict=True,
    )
    matched: dict[int, int] = {}
    for span in shared:
        matched |= _from_the_end(span.base, span.source)
    for own, other in gaps:
        common = shared_length([base[own.start : own.stop], source[other.start : other.stop]])
        matched |= zip(own[:common], other[:common], strict=True)
        matched |= _from_the_end(own[common:], other[common:])
    last = len(source) - 1
    return (*(None if matched.get(at) == last else matched.get(at) for at in range(len(base) - 1)), last)


def places(base: Tokens, source: Tokens, spans: Sequence[Span]) -> dict[str, range]:
    """Return the base's stretches in their order, by name. Without spans, the one span is where the texts differ."""
    last = len(base) - 1
    named = {
        span.name: span.base for span in sorted(spans, key=lambda span: span.base.start) if span.base and span.source
    }
    if not spans:
        first = min(last, shared_length([base, source]))
        named = {"the change": range(first, max(first, len(base) - shared_length([base[::-1], source[first:][::-1]])))}
    before, *gaps = _between(list(named.values()), last)
    found = {"start": before}
    for (name, own), gap in zip(named.items(), gaps, strict=True):
        found |= {name: own, f"after {name}": gap}
    return {name: own for name, own in (found | {"last": range(last, last + 1)}).items() if own}


def _between(spans: Sequence[range], length: int) -> list[range]:
    ordered = sorted(spans, key=lambda span: span.start)
    starts = [0, *(span.stop for span in ordered)]
    stops = [*(span.start for span in ordered), length]
    return list(map(range, starts, stops))


def _from_the_end(own: range, other: range) -> dict[int, int]:
    return dict(zip(reversed(own), reversed(other), strict=False))
