"""Are a few heads enough? The carry and a user's task are asked this in one way.

The heads are those of the finding pairs, confirmed or not, so that the test pairs have no say in their choice. Any
heads of the right layers might do as well, so random ones stand beside them.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd

from carrylens.report.drawing import Figure, dots, sample_sizes
from carrylens.report.tasks import SHARE
from carrylens.sites import Head, other_heads
from carrylens.study.claims import Check, Claim, NoEvidence, NotMeasured, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import HeadSearch, few, in_words, lead, share, shares_by
from carrylens.study.record import Record

_COUNTS = (1, 2, 4)


def units(search: HeadSearch, sizes: Sizes, study: Any) -> Iterator[Unit]:
    def jointly(work: Work) -> pd.DataFrame:
        heads = few(work.record, search.nominated(work.record))
        counts = sorted({min(count, len(heads)) for count in (*_COUNTS, len(heads))})
        draws = other_heads(list(map(Head.parse, heads)), work.model.heads, study.seed)
        kinds = {"leading": [heads[:count] for count in counts]}
        kinds["random"] = [list(map(str, draw)) for draw in draws if draw]
        rows = pd.concat(
            search.patch(study, work, sizes.pairs, own).assign(kind=kind) for kind, own in kinds.items() if own
        )
        return rows.assign(count=rows["component"].str.split().str.len().where(rows["kind"] == "leading", len(heads)))

    label = "Patching the leading heads together"
    yield Unit(search.table("together"), jointly, label=label, cost=120 * sizes.pairs, only_if=search.nominated)


def _rows(search: HeadSearch, record: Record) -> pd.DataFrame:
    rows = some(record.rows(search.table("together")), "head that moves as much as 1% of the change")
    if "kind" not in rows:
        raise NotMeasured("An earlier release measured no random heads here. Run the study's command again.")
    return rows


def _all_of_them(search: HeadSearch, record: Record) -> pd.DataFrame:
    search.require_able(record)
    rows = _rows(search, record)
    return rows[rows["count"] == rows["count"].max()]


def _few_heads(search: HeadSearch, record: Record) -> list[Check]:
    rows = _all_of_them(search, record)
    what = f"Share of the whole change that the {rows['count'].max()} leading heads move together"
    return [
        Check(what, share(rows[rows["kind"] == "leading"]), 0.5, is_share=True, no_effect=0),
        Check("Their lead over random heads of the same layers", lead(rows, "leading", "random"), 0.0),
    ]


def _answer(search: HeadSearch, record: Record) -> str:
    rows = _all_of_them(search, record)
    together = share(rows[rows["kind"] == "leading"])
    patched = few(record, search.nominated(record))
    if not (heads := [head for head in search.confirmed(record) if head in patched]):
        raise NoEvidence("No head held up on fresh pairs.")
    model = record.manifest.model
    among = f"Of the model's {model.layers * model.heads} heads"
    moved = f"{together.percent()} of the difference between a pair's texts, in {together.n} test pairs"
    if len(patched) == 1:
        return f"{among}, {heads[0]} alone moves {moved}."
    return f"{among}, {len(patched)} together move {moved}, led by {in_words(heads[:3])}."


def findings(search: HeadSearch, record: Record) -> Iterator[str]:
    control = shares_by(_rows(search, record).query("kind == 'random'"), ["kind"])["value"]
    yield _answer(search, record) + "".join(
        f" In the leading heads' place, random ones of their layers move {value:z.0%}." for value in control
    )


def summary(search: HeadSearch, record: Record) -> dict[str, str]:
    if not search.is_able(record):
        return {}
    with suppress(NoEvidence):
        return {"answer": _answer(search, record)}
    return {"answer": "The model does this task, but no head held up on fresh pairs."}


def figures(search: HeadSearch, record: Record) -> Iterator[Figure]:
    rows = record.rows(search.table("together"))
    if "kind" not in rows:
        rows = rows.assign(kind="leading", pair=rows["base"] + rows["source"])
    table = some(shares_by(rows, ["count", "kind"]), "clear change")
    table["heads"] = [f"{count} head{'' if count == 1 else 's'}" for count in table.pop("count")]
    chart = dots(table, "heads", "kind", SHARE, shares=False, rule=1)
    caption = (
        "The leading heads are patched together, and random ones are 20 draws from the same layers. A share passes "
        f"100% if heads that work against the answer are left out. {sample_sizes(table, 'test pairs')}."
    )
    yield Figure(search.name("together"), "How many heads it takes", caption, table, chart)


def experiment(search: HeadSearch, paper: str = "") -> Experiment:
    return Experiment(
        name=search.name("together"),
        title="Together",
        question="Are a few heads enough?",
        tables=(search.table("together"),),
        needs=search.tables,
        only_if=search.is_able,
        sizes=lambda study: {"pairs": study.pairs},
        units=partial(units, search),
        figures=partial(figures, search),
        findings=partial(findings, search),
        claims=(
            Claim(
                search.name("few-heads"),
                "A few heads carry it",
                partial(_few_heads, search),
                paper,
                rule="The leading heads together move over half of the change, and more than random heads. They are a "
                "tenth of the model's heads, but at least two and at most ten.",
            ),
        ),
        summary=partial(summary, search),
    )
