"""The figures of wrong digits: which variable mends them, and which of the operands' digits they depend on."""

import pandas as pd

from carrylens.evidence.digits import MENDS, first_wrong, taken_from
from carrylens.evidence.intervals import mean_share, proportion, summarise
from carrylens.report.drawing import Figure, curves, dots, sample_sizes, side_by_side

_FARTHEST = 6


def mends_figure(rows: pd.DataFrame, name: str, title: str) -> Figure:
    wrong = first_wrong(rows)
    wrong = wrong.assign(sums=wrong["width"].astype(str) + " digits")
    parts = (wrong.assign(cause=cause, it=wrong["mended_by"] == cause) for cause in MENDS)
    table = summarise(pd.concat(parts), ["sums", "cause"], "it")
    caption = (
        "The right digits before it are fed in, and a variable is set to its mean in other sums that have the true "
        f"value. Setting both leaves {rows[rows['right']]['with_both'].mean():.0%} of right digits right, and another "
        f"digit's values mend {wrong['with_others'].mean():.0%} of the wrong ones. No sum has an overflow digit. "
        f"{sample_sizes(table, 'wrong sums')}."
    )
    return Figure(name, title, caption, table, dots(table, "sums", "cause", "share of first wrong digits"))


def dependence_figure(rows: pd.DataFrame, name: str, title: str) -> Figure:
    near = rows[rows["offset"].abs() <= _FARTHEST].sort_values(["side", "offset"], kind="stable")
    near = near.assign(digits=near["right"].map({True: "right", False: "wrong"}), operand="in " + near["side"])
    table = summarise(
        near.rename(columns={"offset": "columns_to_the_right"}),
        ["digits", "operand", "columns_to_the_right"],
        "loss",
        mean_share,
    )
    panels = [
        curves(own, "columns_to_the_right", "operand", f"probability that {kind} digits lose", width=340)
        for kind, own in table.groupby("digits")
    ]
    traced = taken_from(rows)
    caption = (
        "One digit of an operand is changed, and the digit that the model wrote loses this share of its probability. A "
        "model that adds the right column loses it at 0, in both operands. "
        f"N = {traced['right'].sum()} right digits and {(~traced['right']).sum()} wrong ones."
    )
    return Figure(name, title, caption, table, side_by_side(*panels))


def mostly_mended_by(rows: pd.DataFrame) -> str:
    """With how well the subspaces steer the digits there, without which a failure to mend says little."""
    causes = first_wrong(rows)["mended_by"]
    usual = causes.mode()[0]
    return (
        f"the first wrong digit is most often mended by {usual}: in {proportion(causes == usual).percent()} of "
        f"{len(causes)} wrong sums. There, the two subspaces can set {rows['follows'].mean():.0%} of all digits to "
        "another digit."
    )


def mostly_taken_from(traced: pd.DataFrame) -> str:
    sources = traced[~traced["right"]]["source"]
    usual = sources.mode()[0]
    return (
        f"Of {len(sources)} wrong digits that were traced, {proportion(sources == usual).percent()} depend on {usual}."
    )
