"""Which neurons add the two digits that the column's heads have fetched?

A mask looks for a small set of later neurons whose swap gives a sum the column of another. If each is a lookup for some
totals, then zeroing it should harm those totals alone. The totals at which it fires are read on other sums.
"""

from collections.abc import Iterator

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Edit,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Profile,
    Record,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment("adding", "Adding", "Which neurons add the digits?", needs_skill=True, parts={"circuit": ""})
_ITSELF = "these neurons"
_RANDOM = "random neurons"
_TESTED = 12
_PROFILED = 4
# A neuron fires for a total if its mean activation there is over this share of the largest.
_FIRES = 0.25


def _layers(study: Sums, role_parts: DataFrame) -> list[str]:
    first = min(Component.parse(part).layer for part in role_parts.query("role == 'column'")["part"])
    return [f"L{layer}N*" for layer in range(first, study.model.layers)]


@experiment.table(cost=16, method="A mask chose the neurons whose swap gives a digit the column of another sum.")
def adding_neurons(study: Sums, role_parts: DataFrame, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows(role_parts)
    finding, tuning = (roles.swaps("column", split, _layers(study, role_parts)) for split in ("find", "tune"))
    return DataFrame({"part": finding.choose("neuron", tuning, seed=study.seed, advance=study.advance)})


@experiment.table(cost=2)
def adding_swaps(study: Sums, role_parts: DataFrame, adding_neurons: DataFrame, role_sums: int) -> DataFrame:
    neurons = list(adding_neurons["part"])
    swaps = study.roles(role_sums).with_rows(role_parts).swaps("column", "test", neurons)
    tables = {_ITSELF: swaps.test(neurons), _RANDOM: swaps.test_random(neurons, study.seed)}
    return pd.concat(rows.assign(swapped=name) for name, rows in tables.items())


@experiment.table(cost=8, method="The neurons that vary most with the column's total were zeroed one at a time.")
def adding_needs(study: Sums, role_parts: DataFrame, adding_neurons: DataFrame, role_sums: int) -> DataFrame:
    """Return what zeroing each neuron takes from the right digit's probability, and whether it `fires` there."""
    roles = study.roles(role_sums).with_rows(role_parts)
    finding, testing = roles.steps("find").recording(list(adding_neurons["part"])), roles.steps("test")
    activations = DataFrame({part: finding.record(part)[:, 0] for part in adding_neurons["part"]})
    by_total = activations.groupby(finding.frame.eval("x_digit + y_digit")).mean()
    neurons = by_total.std().nlargest(_TESTED).index
    rows = testing.measure({"": [], **{part: [Edit.zero(part, at="last")] for part in neurons}})
    untouched, *zeroed = (own.reset_index(drop=True) for _, own in rows.groupby("condition", sort=False))
    fires = by_total.abs() > _FIRES * by_total.abs().max()
    totals = untouched.eval("x_digit + y_digit")
    return (
        pd.concat(
            own.assign(part=part, fires=totals.map(fires[part]), loss=untouched["probability"] - own["probability"])
            for part, own in zip(neurons, zeroed, strict=True)
        )
        .dropna(subset="fires")
        .astype({"fires": bool})
    )


@experiment.table(cost=2)
def adding_profiles(study: Sums, role_parts: DataFrame, adding_needs: DataFrame) -> DataFrame:
    if (width := int(role_parts["width"].iloc[0])) < 3:
        raise DoesNotApply("In sums of two columns, the first has too few pairs of digits for a profile.")
    return study.profile(study.grid(digit=1, column=1, width=width), list(adding_needs["part"].unique()))


def _losses(run: Record, fires: bool) -> pd.Series:
    """Return each sum's mean loss, since the digits and the neurons of one sum are not independent."""
    return run.some("adding_needs", fires=fires).groupby(["x", "y"])["loss"].mean()


@experiment.claim("adding-neurons", "A small set of neurons adds the column's digits")
def suffice(run: Record, bar: float = 0.6, margin: float = 0.2) -> Iterator[Check]:
    """Swapping at most 256 neurons gives the predicted digit in over {bar:.0%} of cases, and over {margin:points} more
    often than random neurons of their layers do.
    """
    own, drawn = (run.some("adding_swaps", swapped=name)["right"] for name in (_ITSELF, _RANDOM))
    yield Check("Swaps of those neurons that give the predicted digit", Estimate.proportion(own), bar, is_share=True)
    yield Check("Their lead over random neurons", Estimate.paired(own, drawn), margin)


@experiment.claim("adding-lookups", "Each is needed only for the totals at which it fires", figure="adding-needs")
def are_lookups(run: Record, least: float = 0.01, bar: float = 0.25) -> Iterator[Check]:
    """Zeroing one costs the right digit over {least:points} at those totals, and under {bar:.0%} of that at others."""
    firing, silent = _losses(run, True).align(_losses(run, False), "inner")
    yield Check("What zeroing a neuron costs at the totals at which it fires", Estimate.change(firing), least)
    if Estimate.mean(firing).low > 0:
        share = Estimate.ratio(silent, firing)
        yield Check("Its cost at other totals, as a share of that", share, bar, above=False, is_share=True, no_effect=1)


@experiment.finding
def how_they_add(run: Record, adding_neurons: DataFrame) -> Iterator[Finding]:
    own, drawn = (Estimate.proportion(run.some("adding_swaps", swapped=name)["right"]) for name in (_ITSELF, _RANDOM))
    yield Finding(
        f"Swapping {len(adding_neurons)} neurons gives a digit another sum's column in {own.percent()} of cases, and "
        f"swapping random ones in {drawn.value:.0%}.",
        own,
    )
    firing, silent = (Estimate.change(_losses(run, fires)) for fires in (True, False))
    yield Finding(
        f"Zeroing one of the {run.some('adding_needs')['part'].nunique()} that vary most costs the right digit "
        f"{firing.points()} at the totals at which it fires, and {silent.points()} at the others.",
        firing,
        "adding-needs",
    )


@experiment.figure
def swaps_and_needs(run: Record, adding_swaps: DataFrame) -> Iterator[Figure]:
    table = summarise(adding_swaps, ["swapped"], "right")
    caption = (
        f"The neurons get their activations at the same digit of another sum. {sample_sizes(table, 'test swaps')}."
    )
    chart = dots(table, "swapped", None, "swaps that give the predicted digit")
    yield Figure("adding", "Swapping the neurons that add", caption, table, chart)

    rows = run.some("adding_needs")
    rows = rows.assign(totals=rows["fires"].map({True: "totals at which it fires", False: "other totals"}))
    table = summarise(rows, ["part", "totals"], "loss", Estimate.change)
    caption = f"Each neuron is zeroed alone, while one digit is written. {sample_sizes(table, 'test digits')}."
    chart = dots(table, "part", "totals", "fall in the right digit's probability", shares=False, unit="points", rule=0)
    yield Figure("adding-needs", "When each neuron is needed", caption, table, chart)

    for part, own in list(run.some("adding_profiles").groupby("part", sort=False))[:_PROFILED]:
        yield Profile(own, ["x_digit", "y_digit"]).figure(f"adding-{part.lower()}")
