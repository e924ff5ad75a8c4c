"""Does each of the two cuts do more harm than the same cut in other heads of its layers?

In a small model most heads matter, so every random draw meets every problem, and their spread is shown.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from carrylens.addition.analysis import TuningSettings
from carrylens.addition.arithmetic.problem import Problem
from carrylens.addition.arithmetic.prompts import tokens_in
from carrylens.addition.evidence.training import Role, after, candidates, detection_heads, roles, with_targets
from carrylens.report.drawing import BLUE, GREY, RED, Figure, dots, sample_sizes
from carrylens.sites import other_heads
from carrylens.study.claims import Check, Claim, DoesNotApply, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import paired, summarise
from carrylens.study.record import Record

_ROLES: tuple[Role, Role] = ("target", "detection")
_LEFT = {"target": "51.58%", "detection": "55.42%"}
_MOST_PROBLEMS = 24
_UNTOUCHED = "untouched"
_FOUND = "the heads found"
_RANDOM = "random heads"


def units(_: Sizes, tuning: TuningSettings) -> Iterator[Unit]:
    for depth in (1, tuning.deep[-1]) if tuning.deep else ():
        problems = tuning.chains(depth, min(tuning.problems, _MOST_PROBLEMS), "test")
        cost = 30 * len(problems) * tokens_in(problems[0])
        run = partial(measure, problems, tuning.seed)
        label = f"Cutting random heads at depth {depth}"
        yield Unit("cut_controls", run, key=str(depth), label=label, cost=cost)


def measure(problems: Sequence[Problem], seed: int, work: Work) -> pd.DataFrame:
    """Return a row for each problem, kind of cut and set of heads. Draws that came out alike are measured once."""
    found = {role: candidates(work.record, role) for role in _ROLES}
    tables = []
    for role, heads in ((role, heads) for role, heads in found.items() if heads):
        drawn = other_heads(heads, work.model.heads, seed, spare=[*found["target"], *found["detection"]])
        distinct = dict.fromkeys(tuple(sorted(draw)) for draw in drawn if draw)
        for method, chosen in [(_UNTOUCHED, ()), (_FOUND, heads), *((_RANDOM, draw) for draw in distinct)]:
            cut = (chosen, ()) if role == "detection" else ((), chosen)
            rows = work.model.sums.cut(problems, [cut] * len(problems), found["target"])
            tables.append(rows.assign(cut=role, method=method, heads=" ".join(map(str, chosen))))
    return pd.concat(tables, ignore_index=True)


def figures(record: Record) -> Iterator[Figure]:
    if not (called := roles(stage := after(record))) or (rows := stage.rows("cut_controls")).empty:
        return
    rows = rows[rows["cut"].isin(called)]
    rows = rows.assign(panel=rows["cut"].map(called) + " heads cut, depth " + rows["depth"].astype(str))
    table = summarise(rows, ["panel", "method", "heads"], "first_digit")
    shades = {_UNTOUCHED: GREY, _FOUND: RED, _RANDOM: BLUE}
    chart = dots(table, "method", "method", "first digit right", panel="panel", fixed=shades, overlaid=True)
    caption = (
        "Each cut alone. Each blue dot is one draw of other heads of the same layers, given the same cut. "
        f"{sample_sizes(table, 'test problems')} for every dot, half with a carry, so a guess gets 50%."
    )
    yield Figure("cut-controls", "Each cut beside random ones", caption, table, chart)


def _by_problem(rows: pd.DataFrame, method: str) -> pd.Series:
    chosen = some(rows[rows["method"] == method], "other heads in those layers to compare with")
    return chosen.groupby(["x", "y"])["first_digit"].mean()


def _harms_only_deep_chains(role: Role, record: Record) -> list[Check]:
    stage = with_targets(record)
    if role == "detection" and not detection_heads(stage):
        raise DoesNotApply("No Detection head was confirmed.")
    rows = some(stage.rows("cut_controls", cut=role), "random controls")
    deep = rows[rows["depth"] > 1]
    shallow = rows[rows["depth"] == 1]
    harm = paired(_by_problem(deep, _RANDOM), _by_problem(deep, _FOUND))
    loss = paired(_by_problem(shallow, _UNTOUCHED), _by_problem(shallow, _FOUND))
    return [
        Check(f"First digits lost at depth {deep['depth'].max()}, beyond the mean of the random cuts", harm, 0.1),
        Check("First digits lost at depth 1, against the untouched model", loss, 0.1, above=False),
    ]


EXPERIMENT = Experiment(
    name="controls",
    title="Controls",
    question="Is that more than any cut would cost?",
    tables=("cut_controls",),
    needs=("circuit",),
    sizes=TuningSettings.sizes,
    units=units,
    figures=figures,
    claims=[
        Claim(
            f"{role}-cut",
            f"Cutting the {role.title()} heads alone harms deep chains and spares depth 1",
            partial(_harms_only_deep_chains, role),
            f"Appendix D and Table 3. Gemma2-2B: CC4 from 99.67% to {_LEFT[role]}, CC1 stays at 100%",
            rule="The deepest trained depth loses over 10 points beyond random cuts, and depth 1 under 10.",
        )
        for role in _ROLES
    ],
)
