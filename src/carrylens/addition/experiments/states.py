"""What does the last token's state hold after each layer? (The paper's Figures 16 and 17, with probes beside them.)"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pandas as pd

from carrylens.addition.arithmetic.problem import Pair, Problem
from carrylens.addition.arithmetic.rows import describe
from carrylens.addition.arithmetic.sampling import balanced_problems, carry_pairs
from carrylens.addition.evidence.carry import able_rows, can_carry, lead_head, required_lead
from carrylens.addition.figures.pictures import state_map
from carrylens.addition.settings import StudySettings
from carrylens.report.drawing import BLUE, GREY, RED, Figure, curves, sample_sizes
from carrylens.sites import Component
from carrylens.study.claims import Check, Claim, DoesNotApply, share_of
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import ratio, shares_of_the_whole, summarise
from carrylens.study.record import Record

if TYPE_CHECKING:
    from carrylens.methods.model import Model

_PLOTTED = 240
_FEWEST_LAYERS = 6
_PENALTIES = np.logspace(-1, 5, 7)


def sizes(study: StudySettings) -> dict[str, Any]:
    return {"states": study.by_preset(96, 360, 960), "pairs": study.pairs}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    if "probes" in study.parts:
        train = balanced_problems(sizes.states, "tune", study.seed, group=study.group)
        test = balanced_problems(sizes.states, "test", study.seed, group=study.group)
        label = "Probing the last token"
        cost = sizes.states * 35
        yield Unit("states", lambda work: measure(work.model, train, test, study.seed), label=label, cost=cost)
    pairs = carry_pairs(1, sizes.pairs, "test", study.seed, group=study.group)
    yield Unit("steps", partial(_steps, pairs), label="Patching the last token", cost=len(pairs) * 22)


def _steps(pairs: Sequence[Pair], work: Work) -> pd.DataFrame:
    """Return a row for each pair and layer: the effect of patching the last token's state after that layer."""
    rows = work.model.sums.patch(pairs, site="residual", at="last", method="exact", advance=work.advance)
    # A layer's input is the state after the layer before. After the last, the state is the source's own.
    last = rows[rows["layer"] == rows["layer"].max()]
    own = last.assign(component="", effect=last["whole"], logit_difference=last["whole_logit_difference"])
    return pd.concat([rows.assign(layer=rows["layer"] - 1), own]).sort_index(kind="stable").reset_index(drop=True)


def measure(model: Model, train: Sequence[Problem], test: Sequence[Problem], seed: int = 0) -> pd.DataFrame:
    """Return a row for each layer and test problem: its place in a t-SNE map, and whether each linear probe got it
    right.

    The probes learn from `train` alone, which also picks their penalty, by leave-one-out.
    """
    from sklearn.linear_model import RidgeClassifierCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rng = np.random.default_rng(seed)
    labels = {
        "carry": [np.array([problem.carries_into(0) for problem in part]) for part in (train, test)],
        # Of a column of several digits, the first: a probe could not learn a thousand classes.
        "column_sum": [
            np.array([10 * problem.digit(0, False) // problem.base for problem in part]) for part in (train, test)
        ],
    }
    about = pd.DataFrame(describe(p) | {"kind": p.kind[:2], "answer_digit": p.answer[0]} for p in test)
    probe = make_pipeline(StandardScaler(), RidgeClassifierCV(_PENALTIES))
    taught, truth = labels["carry"]
    # The sum of the deciding digits' embeddings is what any head that copied both would hand to a probe.
    seen, unseen = (model.sums.activations(part, [Component("residual", 0)], column=1)[0] for part in (train, test))
    about["carry_from_the_embeddings"] = probe.fit(seen, taught).predict(unseen) == truth
    tables = []
    start = None
    outputs = [Component("residual", layer + 1) for layer in range(model.layers)]
    states = (model.sums.activations(part, outputs) for part in (train, test))
    for layer, (seen, unseen) in enumerate(zip(*states, strict=True)):
        right = {}
        controls = {}
        for name, (taught, truth) in labels.items():
            right[name] = probe.fit(seen, taught).predict(unseen) == truth
            controls[f"{name}_shuffled"] = after_shuffling(seen, taught, unseen, probe[-1].alpha_, rng) == truth
        start = _map(unseen[:_PLOTTED], start, seed)
        places = pd.DataFrame(start, columns=["u", "v"], dtype=float)
        tables.append(about.assign(layer=layer, **right, **controls).join(places))
    return pd.concat(tables, ignore_index=True)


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
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    votes = make_pipeline(StandardScaler(), Ridge(penalty)).fit(seen, np.eye(len(seen))).predict(unseen)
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


def _steps_figure(rows: pd.DataFrame) -> Iterator[Figure]:
    if not (table := shares_of_the_whole(rows, ["layer"]).query("layer >= 0").reset_index(drop=True)).empty:
        caption = (
            "The last token's state after each layer, taken from the sum with a carry and put into the sum without. "
            f"The curve rises where the carry reaches that token. {sample_sizes(table, 'test pairs')}."
        )
        chart = curves(table.assign(depth="1"), "layer", "depth", "share of the whole change", shares=False, rule=1)
        yield Figure("steps", "When the carry reaches the last token", caption, table, chart)


def figures(record: Record) -> Iterator[Figure]:
    yield from _steps_figure(record.rows("steps"))
    if (rows := record.rows("states")).empty:
        return
    shades = {"carry": RED, "column sum": BLUE, "carry shuffled": "#f2a673", "column sum shuffled": GREY}
    shades |= {"carry from the embeddings": "#222222"} if "carry_from_the_embeddings" in rows else {}
    long = pd.concat(rows.assign(probe=name, right=rows[name.replace(" ", "_")]) for name in shades)
    table = summarise(long, ["probe", "layer"], "right")
    caption = (
        "Linear probes on the last token after each layer, for whether the first column gets a carry and for that "
        "column's own sum. Each first digit is as often CC as OC. The controls learn from shuffled labels. A carry is "
        "a threshold on two digits' sum, so a probe can work it out in any layer that holds both digits; only the "
        "patches show where the model uses it. "
    )
    if "carry from the embeddings" in shades:
        caption += "The flat line is the same probe on the two digits' embeddings, before the model has done anything. "
    caption += f"{sample_sizes(table, 'test problems')}."
    chart = curves(table, "layer", "probe", "probe accuracy", fixed=shades)
    yield Figure("probes", "What a probe can read there", caption, table, chart)

    points = rows[["layer", "x", "y", "kind", "answer_digit", "u", "v"]].dropna().round(3)
    head = lead_head(record)
    last = int(points["layer"].max())
    chart = state_map(points, head.layer if head else last)
    caption = (
        f"t-SNE of the last token's state, for N = {len(points) // (last + 1)} test problems. Distances between "
        "clusters mean little; the probes are the measurement. The paper's Figures 16 and 17."
    )
    yield Figure("tsne", "The same states as a map", caption, points, chart)


def _step_in(layer: int, rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return, for each pair, what that layer adds to the effect of patching the last token, and the whole change."""
    after, before = (rows[rows["layer"] == at] for at in (layer, layer - 1))
    return after["effect"] - before["effect"].array, after["whole"]


def findings(record: Record) -> Iterator[str]:
    head = lead_head(record)
    rows = record.rows("steps")
    if head and not rows.empty and (share := ratio(*_step_in(head.layer, rows))):
        yield f"Patches show that {share.percent()} of the carry reaches the last token in layer {head.layer}."


def _sudden(record: Record) -> list[Check]:
    head = required_lead(record)
    rows = able_rows(record, "steps", "patches of the last token")
    share = share_of(*_step_in(head.layer, rows), "The effect of changing the digit")
    what = f"Share of the whole change that reaches the last token in layer {head.layer}"
    return [Check(what, share, 0.5, is_share=True, no_effect=0)]


def _gradual(record: Record) -> list[Check]:
    """The paper looked at the states, so this reads them too, with a probe. Any layer might have been the steepest."""
    rows = able_rows(record, "states", "probes")
    right = [own.to_numpy(float) for _, own in rows.groupby("layer")["column_sum"]]
    if len(right) < _FEWEST_LAYERS:
        raise DoesNotApply(f"With fewer than {_FEWEST_LAYERS} layers, any rise is sudden.")
    rises = [after - before for before, after in pairwise(right)]
    steepest = max(range(len(rises)), key=lambda at: rises[at].mean())
    if (share := ratio(rises[steepest], max(right, key=np.mean) - right[0], len(rises))) is None:
        raise DoesNotApply("A probe reads the column's sum no better after any later layer than after the first.")
    what = f"Share of the rise in a probe for the column's sum that comes in its steepest layer, {steepest + 1}"
    return [Check(what, share, 0.5, above=False, is_share=True, no_effect=1)]


EXPERIMENT = Experiment(
    name="states",
    title="States",
    question="When does the last token know the carry?",
    tables=("states", "steps"),
    needs=("behaviour",),
    only_if=can_carry,
    parts={"states": "patches of the last token's state", "probes": "probes and t-SNE maps of that state"},
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "sudden",
            "The carry appears suddenly at their layer",
            _sudden,
            "Appendix B. Mistral-7B: t-SNE clusters part at layer 17",
            "steps",
            rule="Over half of the whole change reaches the last token in the lead head's layer.",
        ),
        Claim(
            "gradual",
            "Modular addition forms gradually",
            _gradual,
            "Appendix B: t-SNE maps, and no figure",
            "probes",
            rule="No layer brings half of the rise in a probe for the column's sum. It needs six layers.",
            part="probes",
        ),
    ),
)
