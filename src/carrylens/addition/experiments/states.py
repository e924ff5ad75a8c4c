"""What does the last token's state hold after each layer? (The paper's Figures 16 and 17, with probes beside them.)"""

from typing import Annotated, Any

import altair as alt
import numpy as np
import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Problem,
    Record,
    addition,
    curves,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "states",
    "States",
    "When does the last token know the carry?",
    needs_skill=True,
    parts={"states": "patches of the last token's state", "probes": "probes and t-SNE maps of that state"},
)
_PLOTTED = 240
_PENALTIES = np.logspace(-1, 5, 7)


@experiment.table(
    each=lambda study, probed: [("all", study.balanced(probed, "tune"), study.balanced(probed, "test"))],
    cost=3,
    part="probes",
    method="Ridge probes on the last token's state were fitted on {probed} sums, and tested on as many others.",
)
def states(train: list[Problem], test: list[Problem], study: Sums) -> DataFrame:
    """Return a row for each layer and test problem: its place in a t-SNE map, and whether each probe got it right.

    The probes learn from `train` alone, which also picks their penalty, by leave-one-out.
    """
    from sklearn.linear_model import RidgeClassifierCV

    model = study.model
    tasks = [addition.as_task(model, sums) for sums in (train, test)]
    labels = {
        "carry": [np.array([each.carries_into(0) for each in sums]) for sums in (train, test)],
        # Of a column of several digits, the first: a probe could not learn a thousand classes.
        "column_sum": [np.array([10 * each.digit(0, False) // each.base for each in sums]) for sums in (train, test)],
    }
    probe = _standardised(RidgeClassifierCV(_PENALTIES))
    about = DataFrame(each.described | {"kind": each.kind[:2], "answer_digit": each.answer[0]} for each in test)
    # The sum of the deciding digits' embeddings is what any head that copied both would hand to a probe.
    seen, unseen = (model.record(task, "L0RES", at="column 2")["L0RES"].sum(1).double().numpy() for task in tasks)
    about["carry_from_the_embeddings"] = probe.fit(seen, labels["carry"][0]).predict(unseen) == labels["carry"][1]
    recordings = [model.record(task, [f"L{layer + 1}RES" for layer in range(model.layers)]) for task in tasks]
    rng = np.random.default_rng(study.seed)
    tables = []
    places = None
    for layer in range(model.layers):
        seen, unseen = (each[f"L{layer + 1}RES"].double().numpy() for each in recordings)
        right = {}
        for name, (taught, truth) in labels.items():
            right[name] = probe.fit(seen, taught).predict(unseen) == truth
            right[f"{name}_shuffled"] = after_shuffling(seen, taught, unseen, probe[-1].alpha_, rng) == truth
        places = _map(unseen[:_PLOTTED], places, study.seed)
        tables.append(about.assign(layer=layer, **right).join(DataFrame(places, columns=["u", "v"], dtype=float)))
    return pd.concat(tables)


def _standardised(estimator: Any) -> Any:
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), estimator)


def after_shuffling(
    seen: Annotated[np.ndarray, "train hidden"],
    taught: Annotated[np.ndarray, "train"],
    unseen: Annotated[np.ndarray, "test hidden"],
    penalty: float,
    rng: np.random.Generator,
) -> Annotated[np.ndarray, "test"]:
    """Return what the probe says after learning from shuffled labels, with a shuffle of its own for each test problem.

    Where the states form clusters, one shuffle for all would get whole clusters right or wrong together, and score far
    from chance. A ridge probe is linear in its labels, so one fit gives each training problem's vote on each test.
    """
    from sklearn.linear_model import Ridge

    votes = _standardised(Ridge(penalty)).fit(seen, np.eye(len(seen))).predict(unseen)
    return np.array([np.bincount(rng.permutation(taught), weights).argmax() for weights in votes])


def _map(
    points: Annotated[np.ndarray, "problems hidden"], previous: Annotated[np.ndarray, "problems 2"] | None, seed: int
) -> Annotated[np.ndarray, "problems 2"]:
    """Each layer starts from the layer before, shrunk, so that the map does not spin as the slider moves."""
    from sklearn.manifold import TSNE

    start = "random" if previous is None else previous * 1e-4
    tsne = TSNE(perplexity=min(30, (len(points) - 1) / 3), init=start, max_iter=400, random_state=seed)
    placed = tsne.fit_transform(points)
    placed -= placed.mean(0)
    return placed / max(np.abs(placed).max(), 1e-30)


@experiment.table(cost=1.5, method="The last token's state was patched after each layer.")
def steps(study: Sums, pairs: int) -> DataFrame:
    """Return a row for each pair and layer: the effect of patching the last token's state after that layer."""
    rows = study.patch(study.draw("test", pairs), site="residual", at="last", method="exact")
    # A layer's input is the state after the layer before. After the last, the state is the source's own.
    last = rows.query("layer == layer.max()")
    own = last.assign(component="", effect=last["whole"], logit_difference=last["whole_logit_difference"])
    return pd.concat([rows.eval("layer = layer - 1"), own]).sort_index(kind="stable")


def _step_at(run: Record, head: str) -> tuple[int, Estimate]:
    """Return the head's layer, and the share of the whole change that reaches the last token in it."""
    layer = Component.parse(head).layer
    after, before = (run.some("steps", layer=at) for at in (layer, layer - 1))
    return layer, Estimate.of_whole(after, minus=before)


@experiment.finding
def arrival(run: Record, lead: str) -> Finding:
    layer, share = _step_at(run, lead)
    return Finding(f"Patches show that {share.percent()} of the carry reaches the last token in layer {layer}.", share)


@experiment.figure
def by_layer(steps: DataFrame) -> Figure:
    table = summarise(steps.query("layer >= 0"), ["depth", "layer"], "effect", Estimate.of_whole)
    caption = (
        "The last token's state after each layer, taken from the sum with a carry and put into the sum without. "
        f"The curve rises where the carry reaches that token. {sample_sizes(table, 'test pairs')}."
    )
    chart = curves(table, "layer", "depth", "share of the whole change", shares=False, rule=1)
    return Figure("steps", "When the carry reaches the last token", caption, table, chart)


@experiment.figure
def probes(states: DataFrame) -> Figure:
    shades = {"carry": "red", "column sum": "blue", "carry shuffled": "#f2a673", "column sum shuffled": "grey"}
    caption = (
        "Linear probes on the last token after each layer, for whether the first column gets a carry and for that "
        "column's own sum. Each first digit is as often CC as OC. The controls learn from shuffled labels. A carry is "
        "a threshold on two digits' sum, so a probe can work it out in any layer that holds both digits; only the "
        "patches show where the model uses it. "
    )
    if "carry_from_the_embeddings" in states:
        shades["carry from the embeddings"] = "#222222"
        caption += "The flat line is the same probe on the two digits' embeddings, before the model has done anything. "
    rows = pd.concat(states.assign(probe=name, right=states[name.replace(" ", "_")]) for name in shades)
    table = summarise(rows, ["probe", "layer"], "right")
    chart = curves(table, "layer", "probe", "probe accuracy", fixed=shades)
    return Figure(
        "probes", "What a probe can read there", f"{caption}{sample_sizes(table, 'test problems')}.", table, chart
    )


@experiment.figure
def state_map(heads: Heads, states: DataFrame) -> Figure:
    points = states[["layer", "x", "y", "kind", "answer_digit", "u", "v"]].dropna().round(3)
    last = int(points["layer"].max())
    first_shown = next((Component.parse(head).layer for head in heads.reliable()), last)
    slider = alt.binding_range(min=0, max=last, step=1, name="Layer ")
    choice = alt.binding_radio(options=["kind", "answer_digit"], labels=["carry", "first digit"], name="Colour by ")
    scale = alt.Scale(domain=[-1.05, 1.05], nice=False)
    chart = (
        alt.Chart(points, width=440, height=340, view=alt.ViewBackground(stroke="#dde1e6"))
        .transform_filter("datum.layer == shown")
        .transform_calculate(label="datum[colouring]")
        .mark_circle(size=50, opacity=0.8)
        .encode(
            x=alt.X("u:Q", scale=scale, axis=None),
            y=alt.Y("v:Q", scale=scale, axis=None),
            color=alt.Color("label:N", title=None),
            tooltip=["x", "y", "kind", alt.Tooltip("answer_digit", title="first digit")],
        )
        .add_params(alt.param("shown", first_shown, slider), alt.param("colouring", "kind", choice))
    )
    caption = (
        f"t-SNE of the last token's state, for N = {len(points) // (last + 1)} test problems. Distances between "
        "clusters mean little; the probes are the measurement. The paper's Figures 16 and 17."
    )
    return Figure("tsne", "The same states as a map", caption, points, chart)


@experiment.claim(
    "sudden",
    "The carry appears suddenly at their layer",
    "Appendix B. Mistral-7B: t-SNE clusters part at layer 17",
    "steps",
)
def sudden(run: Record, lead: str, bar: float = 0.5) -> Check:
    """Over {bar:.0%} of the whole change reaches the last token in the lead head's layer."""
    layer, share = _step_at(run, lead)
    return Check(
        f"Share of the whole change that reaches the last token in layer {layer}",
        share,
        bar,
        is_share=True,
        no_effect=0,
    )


@experiment.claim(
    "gradual", "Modular addition forms gradually", "Appendix B: t-SNE maps, and no figure", "probes", part="probes"
)
def gradual(states: DataFrame, bar: float = 0.5, fewest_layers: int = 6) -> Check:
    """No layer brings {bar:.0%} of the rise in a probe for the column's sum. It needs {fewest_layers:g} layers.

    The paper looked at the states, so this reads them too. Any layer might have been the steepest.
    """
    right = [own.to_numpy(float) for _, own in states.groupby("layer")["column_sum"]]
    if len(right) < fewest_layers:
        raise DoesNotApply(f"With fewer than {fewest_layers} layers, any rise is sudden.")
    rises = np.diff(right, axis=0)
    whole = max(right, key=np.mean) - right[0]
    if not Estimate.mean(whole, len(rises)).low > 0:
        raise DoesNotApply("A probe reads the column's sum no better after any later layer than after the first.")
    steepest = rises.mean(1).argmax()
    what = f"Share of the rise in a probe for the column's sum that comes in its steepest layer, {steepest + 1}"
    return Check(
        what,
        Estimate.ratio(rises[steepest], whole, comparisons=len(rises)),
        bar,
        above=False,
        is_share=True,
        no_effect=1,
    )
