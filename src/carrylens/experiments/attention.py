"""What does each leading head attend to?

A head may do its work before the last token. So each is first patched at one place after another, and its attention
is read from the place where that matters most.
"""

from collections.abc import Iterator

import pandas as pd

from carrylens.report.drawing import Figure, sample_sizes
from carrylens.report.tasks import share_map
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import TESTED, confirmed, in_words, studied_groups
from carrylens.study.intervals import Estimate, mean_share, summarise
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings

_NAMED = 4
_SHARE = "share of its attention"


def _heads(record: Record) -> list[str]:
    return confirmed(record) + confirmed(record, opposing=True)


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def locate(work: Work) -> pd.DataFrame:
        task = study.sample(work, "find", sizes.pairs // 2)
        return work.model.tasks.patch(task, _heads(work.record), work.advance, by_place=True)

    def read(work: Work) -> pd.DataFrame:
        sizes_of_effects = work.tables["task_places"].pivot_table("effect", "component", "place", "sum").abs()
        places = {head: str(sizes_of_effects.loc[head].idxmax()) for head in _heads(work.record)}
        return work.model.tasks.attention(study.sample(work, "test", sizes.pairs), places)

    label = "Finding where the heads act"
    yield Unit("task_places", locate, label=label, cost=100 * sizes.pairs, only_if=_heads)
    yield Unit("task_attention", read, label="Reading attention", cost=16 * sizes.pairs, only_if=_heads)


def _rows(record: Record) -> pd.DataFrame:
    rows = record.rows("task_attention")
    return rows.assign(looking=rows["head"] + " from “" + rows["from"] + "”")


def _by_place(record: Record) -> pd.DataFrame:
    weights = _rows(record).groupby(["head", "from", "looking", "rank", "place", "pair"], sort=False)["weight"].sum()
    return summarise(weights.reset_index(), ["head", "from", "looking", "rank", "place"], "weight", mean_share)


def findings(record: Record) -> Iterator[str]:
    table = _by_place(record)
    most = table.loc[table.groupby("head", sort=False)["value"].idxmax()].head(_NAMED)
    looks = [
        f"{row['looking']} at “{row['place']}” ({Estimate(*row[list(Estimate._fields)]).percent()})"
        for _, row in most.iterrows()
    ]
    yield f"After the source, the first confirmed heads look most as follows: {in_words(looks)}."


def figures(record: Record) -> Iterator[Figure]:
    table = _by_place(record).sort_values("rank", kind="stable")
    caption = (
        "Each head looks from the place where patching it matters most. Attention shows where a head could read, and "
        f"not that it uses what is there. {sample_sizes(table, 'test sources')}."
    )
    order = list(_rows(record)["looking"].unique())
    chart = share_map(table, "place", "looking", title=_SHARE, y_order=order)
    yield Figure("task-attention", "What the heads attend to", caption, table.drop(columns=["rank", "looking"]), chart)
    rows = _rows(record)
    rows = rows[rows["pair"] == rows["pair"].iloc[0]]
    # Tokens repeat, so each label starts with its position.
    labels = rows["position"].astype(str) + " " + rows["token"].str.replace(r"\s", "␣", regex=True)
    shown = rows.assign(token=labels, value=rows["weight"], low=float("nan"), high=float("nan"), n=1)
    chart = share_map(shown, "token", "looking", ["place"], _SHARE, order)
    table = rows[["head", "from", "position", "token", "place", "weight"]]
    yield Figure("task-example", "The same on one text", f"The text is “{rows['source'].iloc[0]}”.", table, chart)


EXPERIMENT = Experiment(
    name="task-attention",
    title="Attention",
    question="Where do those heads look?",
    tables=("task_places", "task_attention"),
    needs=TESTED,
    only_if=studied_groups,
    sizes=lambda study: {"pairs": study.pairs},
    units=units,
    figures=figures,
    findings=findings,
)
