"""Which edges are enough for the task, and which heads write straight into the answer?"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

import pandas as pd

from carrylens.report import circuits
from carrylens.report.drawing import Figure
from carrylens.study.claims import Check, Claim, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.heads import in_words, lead, require_able, share, studied_groups
from carrylens.study.intervals import mean
from carrylens.study.record import Record
from carrylens.study.task_settings import TaskSettings

_LARGEST_SHARE = 0.05
_SHARES = (0.001,)
_EXACT = 24


def sizes(study: TaskSettings) -> dict[str, Any]:
    return {
        "circuit_pairs": ceil(study.pairs * 2 / 3),
        "mask_steps": study.by_preset(0, 80, 200),
        "left_out": study.ablation,
    }


def units(sizes: Sizes, study: TaskSettings) -> Iterator[Unit]:
    def search(work: Work) -> pd.DataFrame:
        finding = study.sample(work, "find", sizes.circuit_pairs)
        testing = study.sample(work, "test", sizes.circuit_pairs)
        wanted = {"steps": sizes.mask_steps, "ablation": sizes.left_out, "candidates": _EXACT}
        found = work.model.tasks.circuit(
            finding, testing, work.advance, largest_share=_LARGEST_SHARE, shares=_SHARES, **wanted
        )
        return circuits.as_one_table(*found)

    yield Unit("task_circuit", search, label="Finding the circuit", cost=700 * sizes.circuit_pairs)


def _noun(parts: pd.DataFrame) -> str:
    return "nodes" if "node" in parts else "edges"


def _writers(record: Record) -> dict[str, list[str]]:
    """Return the heads whose edge into the logits clearly helps on the test pairs, and those that work against."""
    writers: dict[str, list[str]] = {"for": [], "against": []}
    rows = record.rows("task_circuit")
    if "receiver" not in rows or not studied_groups(record):
        return writers
    parts, _ = circuits.as_two_tables(rows)
    direct = parts[parts["exact"] & (parts["receiver"] == "logits") & parts["sender"].str.contains("H")]
    means = {head: mean(own, direct["sender"].nunique()) for head, own in direct.groupby("sender")["effect"]}
    for head in sorted(means, key=lambda head: -abs(means[head].value)):
        if means[head].low > 0 or means[head].high < 0:
            writers["for" if means[head].value > 0 else "against"].append(str(head))
    return writers


def findings(record: Record) -> Iterator[str]:
    parts, runs = circuits.as_two_tables(record.rows("task_circuit"))
    yield circuits.circuit_sentence(circuits.circuit_summary(runs), _noun(parts))
    writers = {way: heads for way, heads in _writers(record).items() if heads}
    if writers:
        listed = ", and ".join(f"{way} it, {in_words(heads)}" for way, heads in writers.items())
        yield (
            f"Among the largest edges, these heads write straight into the answer: {listed}. A head's whole effect can "
            "have the other sign, since later heads react to it."
        )


def _small_circuit(record: Record) -> list[Check]:
    require_able(record)
    parts, runs = circuits.as_two_tables(some(record.rows("task_circuit"), "circuit"))
    chosen = circuits.circuit_summary(runs)
    runs = runs[runs["size"] == chosen["size"]]
    runs = runs.assign(effect=runs["metric"] - runs["base"], whole=runs["source"] - runs["base"])
    what = f"Share of the change that {chosen['size']:,} of the {chosen['total']:,} {_noun(parts)} keep"
    return [
        Check(what, share(runs[runs["kind"] == chosen["how"]]), 0.5, is_share=True, no_effect=0),
        Check("Their lead over the same circuit with other heads", lead(runs, chosen["how"], "random"), 0.0),
    ]


def figures(record: Record) -> Iterator[Figure]:
    rows = record.rows("task_circuit")
    parts, runs = circuits.as_two_tables(rows)
    drawing = circuits.circuit_figure(circuits.parts_summary(parts, runs), record.manifest.model.layers)
    yield replace(drawing, name="task-circuit")
    yield replace(circuits.faithfulness_figure(runs, _noun(parts)), name="task-faithfulness")


EXPERIMENT = Experiment(
    name="task-circuit",
    title="Circuit",
    question="Which edges are enough?",
    tables=("task_circuit",),
    needs=("task_behaviour",),
    only_if=studied_groups,
    parts={"circuit": "the circuit of edges, and its faithfulness"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "task-circuit",
            "A small circuit does most of the task",
            _small_circuit,
            figure="task-faithfulness",
            rule="It keeps over half of the change, and more than with other heads.",
        ),
    ),
    summary=lambda record: {"writing_heads": _writers(record)},
)
