"""Where a token holds several digits, is a carry inside it as hard as one that crosses to the next token?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.sampling import single_carries
from carrylens.addition.settings import StudySettings
from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import proportion, summarise
from carrylens.study.record import Record

_INSIDE = "inside the first token"
_ACROSS = "from the second token"


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    if study.group == 1:
        return
    places = {"none": None, _INSIDE: study.group - 1, _ACROSS: study.group}
    for carry, place in places.items():
        problems = single_carries(place, 4 * sizes.behaviour, "test", study.seed, study.group)
        label = "Carries inside and across tokens"
        cost = 8 * len(problems)
        yield Unit("tokens", partial(_measure, carry, problems), key=str(place or 0), label=label, cost=cost)


def _measure(carry: str, problems: Sequence[Problem], work: Work) -> pd.DataFrame:
    return work.model.sums.first_digits(problems).assign(carry=carry)


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("tokens")
    table = summarise(rows, ["carry"], "first_digit")
    caption = (
        "Sums of two tokens with one carry or none, by where that carry comes from. "
        f"{sample_sizes(table, 'test problems')} of each kind."
    )
    chart = dots(table.assign(series=""), "carry", "series", "first token right")
    yield Figure("tokens", "Carries inside a token and across tokens", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("tokens")
    right = {carry: proportion(part).percent() for carry, part in rows.groupby("carry")["first_digit"]}
    yield (
        f"A column here is a token of {len(rows['x'].iloc[0]) // 2} digits, and a first digit is a first token. It "
        f"is right in {right[_INSIDE]} of sums with a carry inside it, {right[_ACROSS]} with one from the next "
        f"token, and {right['none']} with none. No sampled sum overflows, since that could shift every token."
    )


EXPERIMENT = Experiment(
    name="tokens",
    title="Tokens",
    question="Are carries inside a token easier?",
    tables=("tokens",),
    sizes=lambda study: {"behaviour": study.problems},
    units=units,
    figures=figures,
    findings=findings,
)
