"""Where do the Detection and Target heads look, and what does cutting them cost? (The paper's Figure 9 and Table 3.)

In a small model most heads matter, so each cut alone stands beside the same cut in every draw of other heads.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    NoEvidence,
    Problem,
    addition,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums, TrainedHeads, TrainedSums

patterns = Experiment("patterns", "Attention", "Where do they look?")
experiment = Experiment("controls", "Cuts", "What does cutting the circuit cost?")
_ROLES = ("target", "detection")
_MOST_PROBLEMS = 24
_FAINTEST_LINE = 0.05
_UNTOUCHED = "untouched"
_FOUND = "the heads found"
_RANDOM = "random heads"
_TABLE_3 = "Appendix D and Table 3. Gemma2-2B: CC4 from 99.67% to {}, CC1 stays at 100%"


def _roles(heads: TrainedHeads) -> dict[str, str]:
    if not heads.roles:
        raise NoEvidence("No head has a role to be shown in.")
    return heads.roles


@patterns.table(cost=0.5)
def circuit_pattern(study: TrainedSums, heads: TrainedHeads, circuit: DataFrame) -> DataFrame:
    problem = study.problems(study.deep[-1], 1)[0]
    target, detection = map(heads.candidates, _ROLES)
    whole = addition.pattern(study.model, problem, detection + target).assign(cut=False)
    return pd.concat([whole, addition.pattern(study.model, problem, target, detection).assign(cut=True)])


@patterns.figure
def on_one_sum(heads: TrainedHeads) -> Figure:
    rows = heads.run.some("circuit_pattern", cut=False)
    last = rows["query"][rows["writes"] != ""].min()
    rows = rows[rows["query"] <= last]
    tokens = rows.drop_duplicates("key")[["key", "key_token"]]
    digits = tokens[tokens["key_token"].str.contains("[0-9]")]["key"].tolist()
    problem = Problem(int(rows["x"].iloc[0]), int(rows["y"].iloc[0]))
    problem = problem.in_groups(2 * problem.digits // len(digits))
    tokens = tokens.assign(decides=tokens["key"].isin(digits[problem.deciding(0) :: problem.width]))
    looking = {"detection": digits[problem.width :], "target": [last]}
    table = pd.concat(
        rows[(rows["head"] == head) & rows["query"].isin(looking[role])].assign(panel=f"{called} head {head}")
        for role, called in sorted(_roles(heads).items())
        for head in heads.candidates(role)
    )[["panel", "query", "key", "query_token", "key_token", "weight"]]
    caption = (
        f"The sum {problem.x} + {problem.y}, whose first digit is decided by the column in orange. A line runs from a "
        "token in the lower row to one that it looks at in the upper row, and is stronger for more attention."
    )
    title = "The circuit on one sum" if heads.targets else "The deep chains' head on one sum"
    return Figure("circuit-digits", title, caption, table, _lines_between_tokens(table, tokens))


def _lines_between_tokens(weights: DataFrame, tokens: DataFrame) -> Any:
    """Draw the `tokens` twice in each `panel`, with a line from each query below to each key above that it sees."""
    scale = alt.Scale(domain=[-0.5, len(tokens) - 0.5], nice=False)
    colour = alt.condition("datum.decides", alt.value("#d55e00"), alt.value("#7b8490"))
    text = alt.Chart(tokens).mark_text(fontSize=16, fontWeight="bold")
    text = text.encode(x=alt.X("key:Q", scale=scale, axis=None), text="key_token:N", color=colour)
    panels = []
    for name, own in weights.groupby("panel", sort=False):
        lines = (
            alt.Chart(own[own["weight"] > _FAINTEST_LINE].round(3))
            .mark_rule(color="#0072b2", strokeWidth=3)
            .encode(
                x=alt.X("query:Q", scale=scale, axis=None),
                x2="key:Q",
                y=alt.value(88),
                y2=alt.value(22),
                opacity=alt.Opacity("weight:Q", scale=alt.Scale(domain=[0, 1], range=[0, 1]), legend=None),
                tooltip=[alt.Tooltip("weight:Q", format=".0%", title="attention")],
            )
        )
        layers = [lines, text.encode(y=alt.value(10)), text.encode(y=alt.value(100))]
        panels.append(alt.LayerChart(layer=layers, width=min(330, 18 * len(tokens)), height=110, title=name))
    return alt.concat(*panels, columns=2, spacing=36)


@patterns.figure
def whole_patterns(heads: TrainedHeads) -> Figure:
    rows = heads.run.some("circuit_pattern")
    groups = {called: heads.candidates(role) for role, called in sorted(_roles(heads).items())}
    after_the_cut = f"{heads.roles['target']}, with the others cut"
    if "detection" in heads.roles:
        groups[after_the_cut] = heads.candidates("target")
    reading = "Pairing heads draw a diagonal from y's digits to x's. The paper's Figure 9."
    figure = addition.pattern_figure(
        rows.assign(group=rows["cut"].map({True: after_the_cut, False: None})), groups, reading
    )
    return replace(figure, name="circuit-pattern", title="Where they look")


def _shallow_and_deep(study: TrainedSums, problems: int) -> Iterator[tuple[Any, ...]]:
    if study.deep:
        for depth in (1, study.deep[-1]):
            yield depth, study.problems(depth, min(problems, _MOST_PROBLEMS))


@experiment.table(
    each=_shallow_and_deep, cost=30, method="Each kind of head was cut, beside other heads of the same layers."
)
def cut_controls(sums: list[Problem], study: Sums, heads: TrainedHeads, circuit: DataFrame) -> DataFrame:
    """Return a row for each problem, kind of cut and set of heads. Draws that came out alike are measured once."""
    tables = []
    for role in filter(heads.candidates, _ROLES):
        found = heads.candidates(role)
        draws = dict.fromkeys(
            tuple(sorted(draw, key=Component.parse)) for draw in study.others(found, list(circuit["head"])) if draw
        )
        for method, chosen in [(_UNTOUCHED, ()), (_FOUND, found), *((_RANDOM, draw) for draw in draws)]:
            cut = (chosen, ()) if role == "detection" else ((), chosen)
            rows = addition.cut(study.model, sums, [cut] * len(sums), heads.candidates("target"))
            tables.append(rows.assign(cut=role, method=method, heads=" ".join(chosen)))
    return pd.concat(tables)


@experiment.figure
def the_whole_circuit(heads: TrainedHeads) -> Iterator[Figure]:
    called = _roles(heads)
    methods = {"baseline": _UNTOUCHED} | {role: f"{name} heads cut" for role, name in called.items()}
    if "detection" in called:
        methods["combined"] = "both cut"
    # The random row makes both cuts, so it is no control for one of them alone.
    if "detection" in called or not heads.candidates("detection"):
        methods["random"] = "random heads cut"
    rows = heads.run.some("circuit_ablation").query("method in @methods").replace({"method": methods})
    caption = (
        f"The {called['target']} heads lose the last token's attention to the deciding column, and any others the edge "
        "within each column. Random heads of the same layers get all the cuts, in draws that the problems take "
        "by turns."
    )
    panels = rows.assign(depth=rows["depth"].map("depth {}".format))
    yield addition.by_kind("circuit-ablation", "Cutting the circuit", caption, panels, "method", panel="depth")
    figure = addition.in_figures("circuit-table", "The paper's Table 3.", rows)
    weights = rows.groupby(["depth", "method"], sort=False)["target_attention"].mean().map("{:.2f}".format)
    yield replace(figure, table=figure.table.assign(**{"their weight on the deciding column": weights.to_numpy()}))


@experiment.figure
def each_cut_alone(heads: TrainedHeads) -> Figure:
    called = _roles(heads)
    rows = heads.run.some("cut_controls").query("cut in @called")
    rows = rows.assign(panel=rows["cut"].map(called) + " heads cut, depth " + rows["depth"].astype(str))
    table = summarise(rows, ["panel", "method", "heads"], "first_digit")
    shades = {_UNTOUCHED: "grey", _FOUND: "red", _RANDOM: "blue"}
    chart = dots(table, "method", "method", "first digit right", panel="panel", fixed=shades, overlaid=True)
    caption = (
        "Each cut alone. Each blue dot is one draw of other heads of the same layers, given the same cut. "
        f"{sample_sizes(table, 'test problems')} for every dot, half with a carry, so a guess gets 50%."
    )
    return Figure("cut-controls", "Each cut beside random ones", caption, table, chart)


def _lost(rows: DataFrame, method: str, against: str) -> Estimate:
    """Return how many fewer first digits are right under one method than another. A problem's draws are averaged."""
    right = rows.pivot_table("first_digit", ["x", "y"], "method")
    if against not in right:
        raise NoEvidence("Those layers have no other heads to compare with.")
    return Estimate.paired(right[against], right[method])


@experiment.claim(
    "two-mechanisms", "Cutting the circuit harms deep chains and spares depth 1", _TABLE_3.format("44.11%")
)
def two_mechanisms(heads: TrainedHeads, bar: float = 0.1) -> Iterator[Check]:
    """Against random cuts, accuracy loses over {bar:points} from depth 3 on, and under {bar:points} at depth 1."""
    heads.require_targets()
    deep, shallow = (
        _lost(heads.run.some("circuit_ablation").query(which), "combined", "random")
        for which in ("depth >= 3", "depth == 1")
    )
    yield Check("Loss of first-digit accuracy at depth 3 and beyond: both cuts against random ones", deep, bar)
    yield Check("The same loss at depth 1", shallow, bar, above=False)


def _harms_only_deep_chains(heads: TrainedHeads, role: str, bar: float) -> Iterator[Check]:
    heads.require_targets()
    if role == "detection" and not heads.detectors:
        raise DoesNotApply("No Detection head was confirmed.")
    rows = heads.run.some("cut_controls", cut=role)
    what = f"First digits lost at depth {rows['depth'].max()}, beyond the mean of the random cuts"
    yield Check(what, _lost(rows.query("depth > 1"), _FOUND, _RANDOM), bar)
    what = "First digits lost at depth 1, against the untouched model"
    yield Check(what, _lost(rows.query("depth == 1"), _FOUND, _UNTOUCHED), bar, above=False)


@experiment.claim(
    "target-cut",
    "Cutting the Target heads alone harms deep chains and spares depth 1",
    _TABLE_3.format("51.58%"),
    "cut-controls",
)
def target_cut(heads: TrainedHeads, bar: float = 0.1) -> Iterator[Check]:
    """The deepest trained depth loses over {bar:points} beyond random cuts, and depth 1 under {bar:points}."""
    return _harms_only_deep_chains(heads, "target", bar)


@experiment.claim(
    "detection-cut",
    "Cutting the Detection heads alone harms deep chains and spares depth 1",
    _TABLE_3.format("55.42%"),
    "cut-controls",
)
def detection_cut(heads: TrainedHeads, bar: float = 0.1) -> Iterator[Check]:
    """The deepest trained depth loses over {bar:points} beyond random cuts, and depth 1 under {bar:points}."""
    return _harms_only_deep_chains(heads, "detection", bar)
