"""What does the hypothesis say, and does it hold when all its variables are swapped at once?"""

from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Estimate,
    Experiment,
    Figure,
    Finding,
    NoEvidence,
    NotMeasured,
    Record,
    VariableSource,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment(
    "hypothesis",
    "Together",
    "Do the variables work together?",
    sizes=lambda study: {name: size for name, size in study.sizes.items() if name == "reads"},
)
_ALL = "all variables"
_ANSWER = "answer"


@experiment.table(
    each=lambda variables: [("all",)] if len(variables) > 1 else [],
    method="All variables were then swapped at once, each from a source of its own.",
)
def variables_together(study: VariableSource, run: Record, variables: list[str]) -> DataFrame:
    if not all(tasks := study.together()):
        raise NoEvidence("No swap of all variables predicts another answer than a swap of one of them does.")
    lanes = [
        (study.recorded(name, task), study.located(run, name)) for name, task in zip(variables, tasks, strict=True)
    ]
    (first, parts), *others = lanes
    tables = {_ALL: first.test(parts, others)}
    tables |= {f"only {name}": recorded.test(own) for name, (recorded, own) in zip(variables, lanes, strict=True)}
    return pd.concat(rows.assign(swapped=name) for name, rows in tables.items())


def _together(run: Record) -> Estimate:
    return Estimate.proportion(run.some("variables_together", swapped=_ALL)["right"])


@experiment.claim("variables-together", "The variables can be swapped together")
def together(run: Record, bar: float = 0.6) -> Check:
    """Over {bar:.0%} of the swaps of all variables, each from its own source, give the predicted answer."""
    if len(VariableSource.names(run)) < 2:
        raise NotMeasured("This takes a hypothesis with several variables.")
    return Check("Share of the swaps of all variables that give their target", _together(run), bar, is_share=True)


@experiment.finding
def all_at_once(run: Record) -> Finding:
    share = _together(run)
    return Finding(
        f"Swapping all variables at once, each from its own source, gives the predicted answer in {share.percent()} of "
        f"{share.n} test cases.",
        share,
        "variables-together",
        weight=1,
    )


@experiment.figure
def beside_single_swaps(variables_together: DataFrame) -> Figure:
    table = summarise(variables_together, ["swapped"], "right")
    caption = f"The target needs every swap, so one alone should not give it. {sample_sizes(table, 'test cases')}."
    chart = dots(table, "swapped", None, "swaps that give the target of all")
    return Figure("variables-together", "All variables at once", caption, table, chart)


@experiment.figure
def diagram(run: Record) -> Figure:
    """Each name stands one row below the lowest that it reads."""
    if not (reads := run.manifest.sizes.get("reads")):
        raise NoEvidence("A file of pairs has no hypothesis to draw.")
    rows: dict[str, int] = {}
    for name, sources in reads.items():
        rows[name] = 1 + max((rows.setdefault(source, 0) for source in sources), default=0)
    nodes = DataFrame({"name": list(rows), "row": list(rows.values())})
    by_row = nodes.groupby("row")["name"]
    nodes["across"] = (by_row.cumcount() + 0.5) / by_row.transform("size")
    nodes["kind"] = ["answer" if name == _ANSWER else "variable" if name in reads else "input" for name in rows]
    edges = DataFrame([(source, name) for name, own in reads.items() for source in own], columns=["name", "read_by"])
    ends = edges.merge(nodes, on="name").merge(nodes, left_on="read_by", right_on="name", suffixes=("", "_to"))
    place: dict[str, Any] = {
        "x": alt.X("across:Q", axis=None, scale=alt.Scale(domain=[0, 1])),
        "y": alt.Y("row:Q", axis=None, scale=alt.Scale(domain=[max(rows.values()) + 0.2, -0.4], nice=False)),
    }
    colours = alt.Scale(domain=["input", "variable", "answer"], range=["#7b8490", "#0072b2", "#d55e00"])
    points = alt.Chart(nodes).encode(**place)
    chart = alt.layer(
        alt.Chart(ends).mark_rule(color="#c3c9d1", strokeWidth=1.5).encode(**place, x2="across_to", y2="row_to"),
        points.mark_circle(size=140, opacity=1).encode(color=alt.Color("kind:N", scale=colours, title=None)),
        points.mark_text(dy=-14, fontSize=13, stroke="white", strokeWidth=4).encode(text="name"),
        points.mark_text(dy=-14, fontSize=13).encode(text="name"),
    ).properties(width=min(600, max(300, 100 * by_row.size().max())), height=70 * max(rows.values()) + 30)
    return Figure(
        "hypothesis", "The hypothesis", "Each value is made from those above it that it is joined to.", edges, chart
    )


@experiment.figure
def one_swap(run: Record) -> Figure:
    columns = {}
    for name in VariableSource.names(run):
        rows = run.of(variable=name).some("variable_tests")
        if "wrote" not in rows:
            raise NoEvidence("This run did not keep what the model wrote.")
        swapped = rows.iloc[0]
        untouched = rows[rows["swapped"] == "no swap"].iloc[0]
        columns[f"swapping {name}"] = {
            "The base": swapped["base"],
            "The model's next token": untouched["wrote"],
            "The source": swapped["source"],
            "Predicted after the swap": swapped["target"],
            "The model's next token then": swapped["wrote"],
        }
    table = DataFrame(columns).reset_index(names="")
    return Figure("one-swap", "One real swap", "It is the first test pair, whatever its outcome.", table)


@experiment.json
def figures_together(run: Record) -> dict[str, Any]:
    accuracy, low, high, n = _together(run)
    return {"together": {"accuracy": accuracy, "low": low, "high": high, "n": n}}
