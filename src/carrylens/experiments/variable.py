"""Do the parts that a search chose hold the variable? They are swapped on test pairs, beside controls.

A fit can make nearly anything work, and a swap of a variable's inputs gives the same answers as one of the variable.
So the controls include fits that should fail, and an attempt to swap each input alone.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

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
    NoEvidence,
    Record,
    Subspace,
    VariableSource,
    dots,
    sample_sizes,
    summarise,
)

experiment = Experiment("variable", "Variable", "Is each variable there?")

ITSELF = ("the subspace", "the heads", "the neurons", "the features")
NOTHING = "no swap"
RANDOM = ("a random subspace", "random heads", "random neurons", "random features")
SHUFFLED = "a fit to shuffled targets"
WHOLE = "the whole state"
COPYING = "the source itself"
RIVAL = "another variable"
UNTRAINED = "a fit on random weights"
MEANS = "a difference of means"
IDLE = "swaps that should change nothing"
BEFORE_IDLE = "the same bases, with no swap"
REAL = "the real text, for its own answer"
# Runs of format 3 fitted in all directions, and then tested the fit without those in which texts do not vary.
NATURAL = "only where texts vary"
CONTROLS = (NOTHING, COPYING, RIVAL, WHOLE, *RANDOM, SHUFFLED, UNTRAINED)
_KINDS = ("subspace", "heads", "neurons", "features")

# More than this share of the swaps must give their target.
HOLDS_IT = 0.6
# The parts must lead each control by so much, and may lose so much to idle swaps or to the real text.
_MARGIN = 0.2
# An input can be swapped alone if more than this share of those swaps work.
_SEPARABLE = 0.5
_NOT_DORMANT = 0.5


def _each_variable(suffix: str, *kinds: str) -> Callable[..., list[tuple[str, str]]]:
    return lambda variables, within: [
        (name.lower() + suffix, name) for name in variables if within in (kinds or _KINDS)
    ]


@experiment.table(each=_each_variable(""))
def variable_tests(variable: str, study: VariableSource, run: Record, count: int, within: str) -> DataFrame:
    parts = study.located(run, variable)
    kind = _KINDS.index(within)
    task = study.swaps(variable, "test")
    testing = study.recorded(variable, "test")
    tables = {ITSELF[kind]: testing.test(parts), NOTHING: testing.test()}
    tables[RANDOM[kind]] = testing.test_random(parts, study.seed)
    if within == "subspace":
        site = parts[0].component
        tables[WHOLE] = testing.test([site])
        tables[MEANS] = testing.test([study.recorded(variable, "find").between_means(site, parts[0].rank)])
    if "confused" in task.columns:
        predicted = task.columns["confused"][tables[NOTHING]["pair"]].to_numpy()
        tables[RIVAL] = tables[NOTHING].assign(right=predicted, top=predicted, wrote="")
    others = [
        (study.idle(variable), {IDLE: parts, BEFORE_IDLE: []}),
        (study.real(variable), {REAL: []}),
        (task.exchanged(), {COPYING: []}),
    ]
    for other, swapped in (each for each in others if each[0]):
        # The verdict says so if a control has no pairs.
        with suppress(NoEvidence):
            recorded = study.recorded(variable, other)
            tables |= {name: recorded.test(own) for name, own in swapped.items()}
    return pd.concat(rows.assign(variable=variable, swapped=name) for name, rows in tables.items())


def _searched_again(study: VariableSource, parts: list[Any], recorded: list[Any], steps: int) -> DataFrame:
    """Search as before on other finding and tuning pairs, and return the outcomes on other test pairs."""
    finding, tuning, testing = recorded
    if isinstance(parts[0], Subspace):
        return testing.test([finding.fit(parts[0].component, parts[0].rank, tuning, steps, study.seed, study.advance)])
    return testing.test(finding.choose(Component.parse(parts[0]).site, tuning, seed=study.seed, advance=study.advance))


@experiment.table("variable_tests", each=_each_variable("-shuffled", "subspace", "neurons", "features"), cost=2)
def shuffled_targets(variable: str, study: VariableSource, run: Record, steps: int) -> DataFrame:
    """Fit and test on shuffled targets. On the true ones, a fit that chanced on the real direction would count."""
    tasks = (study.swaps(variable, split).shuffled(study.seed) for split in ("find", "tune", "test"))
    rows = _searched_again(study, study.located(run, variable), [study.recorded(variable, own) for own in tasks], steps)
    return rows.assign(variable=variable, swapped=SHUFFLED)


@experiment.table(
    each=_each_variable(""),
    cost=3,
    method="For each input of a variable, we fitted a subspace in the same place to swap that input alone.",
)
def variable_inputs(variable: str, study: VariableSource, run: Record, steps: int) -> DataFrame:
    tasks = [study.apart(variable, split) for split in ("find", "tune", "test")]
    if len(inputs := [name for name in tasks[0] if all(name in own for own in tasks)]) < 2:
        raise NoEvidence(f"No two inputs of {variable} can be changed apart.")
    tables = []
    for name in inputs:
        finding, tuning, testing = (study.recorded(variable, own[name]) for own in tasks)
        fitted = finding.fit_inside(study.located(run, variable), tuning, steps, study.seed)
        tables.append(testing.test(fitted).assign(variable=variable, input=name))
    return pd.concat(tables)


@experiment.table(each=lambda study: [(width, width) for width in study.sizes.get("widths", ())])
def variable_widths(width: int, study: Any, run: Record, variables: list[str]) -> DataFrame:
    testing = study.recorded(variables[0], replace(study, width=width).swaps(variables[0], "test"))
    return testing.test(study.located(run, variables[0])).assign(width=width)


@experiment.table("variable_tests", each=_each_variable("-untrained", "subspace", "neurons"), cost=6)
def random_weights(variable: str, study: VariableSource, run: Record, steps: int) -> DataFrame:
    study.memo.clear()
    twin = study.model.with_random_weights(study.seed)
    recorded = [study.recorded(variable, split, twin) for split in ("find", "tune", "test")]
    study.memo.clear()
    rows = _searched_again(study, study.located(run, variable), recorded, steps)
    return rows.assign(variable=variable, swapped=UNTRAINED)


class Tested:
    """What a run has measured of one variable."""

    def __init__(self, run: Record, name: str) -> None:
        self.run = run.of(variable=name)
        self.name = name.removeprefix("the ")
        self.rows = self.run.some("variable_tests")
        (self.itself,) = set(ITSELF).intersection(self.rows["swapped"])
        self.accuracy = Estimate.proportion(self.outcomes(self.itself))
        # A hypothesis's swaps are drawn so that copying the source cannot work. In a file's, it may.
        self.controls = [name for name in CONTROLS if self.score(name) and (name != WHOLE or not self.score(RIVAL))]

    @classmethod
    def each(cls, run: Record) -> list["Tested"]:
        return [cls(run, name) for name in VariableSource.names(run)]

    @classmethod
    def working(cls, run: Record) -> list["Tested"]:
        """Return the variables whose swaps work, or say why there is none."""
        for each in cls.each(run):
            each.require_telling_pairs()
        if not (working := [each for each in cls.each(run) if each.accuracy.low > HOLDS_IT]):
            raise DoesNotApply("No swap of a variable clearly works.")
        return working

    @property
    def parts(self) -> list[Any]:
        return VariableSource.located(self.run, self.run.where["variable"])

    @property
    def is_found(self) -> bool:
        return experiment.claims[0].verdict(self.run).verdict == "supported"

    @property
    def real_text(self) -> Estimate | None:
        """Return how often the untouched model's top answer to a base is its own, where the pairs say which that is."""
        return self.score(REAL, "top") or self.score(BEFORE_IDLE, "top")

    @property
    def inputs(self) -> dict[str, Estimate]:
        """Return how often each input could be swapped alone."""
        rows = self.run.rows("variable_inputs")
        return {name: Estimate.proportion(own) for name, own in rows.groupby("input")["right"]} if len(rows) else {}

    @property
    def holds(self) -> str | None:
        """Say whether the parts hold the variable's `value` or its `inputs`, if the run can tell."""
        if not self.inputs or self.accuracy.low <= HOLDS_IT:
            return None
        if any(share.low > _SEPARABLE for share in self.inputs.values()):
            return "inputs"
        return "value" if all(share.high < _SEPARABLE for share in self.inputs.values()) else None

    def outcomes(self, swapped: str, column: str = "right") -> pd.Series:
        """Return the outcomes of one kind of swap, of which there may be none. Runs of format 3 lack `top`."""
        return self.run.rows("variable_tests", swapped=swapped).get(column, pd.Series()).dropna()

    def score(self, swapped: str, column: str = "right") -> Estimate | None:
        return Estimate.proportion(own) if len(own := self.outcomes(swapped, column)) else None

    def check(self, what: str, estimate: Estimate, bar: float, **how: Any) -> Check:
        return Check(
            what if self.name == "variable" else f"For {self.name}, {what[0].lower()}{what[1:]}", estimate, bar, **how
        )

    def require_telling_pairs(self) -> None:
        for control in (name for name in (COPYING, WHOLE) if name in self.controls):
            if (share := self.outcomes(control).mean()) > 1 - _MARGIN:
                raise DoesNotApply(
                    f"These pairs cannot show a variable: {control} gives the target in {share:.0%} of them, so a "
                    "swap may move the answer and not the variable. Let the two texts differ in other things too, so "
                    "that the target is not the source's own answer, or name a site that holds more with --component."
                )

    def lead_over(self, control: str) -> Check:
        its = self.run.some("variable_tests", swapped=control)["right"]
        if control in (COPYING, SHUFFLED, UNTRAINED):
            return self.check(f"Its lead over {control}", self.accuracy.minus(Estimate.proportion(its)), _MARGIN)
        return self.check(f"Its lead over {control}", Estimate.paired(self.outcomes(self.itself), its), _MARGIN)

    def leaves_idle_swaps_alone(self) -> Check:
        if not self.score(IDLE):
            raise DoesNotApply(
                "These pairs cannot show that a swap between equal values changes nothing, since no two test texts are "
                "known to have one value. Give foils, and more pairs with the same answers."
            )
        change = Estimate.paired(self.outcomes(IDLE), self.outcomes(BEFORE_IDLE))
        return self.check("What a swap between texts of one value does to right answers", change, -_MARGIN)

    def is_not_dormant(self) -> Check:
        nothing, natural, whole = (self.outcomes(name).to_numpy(float) for name in (NOTHING, NATURAL, self.itself))
        left = Estimate.ratio(natural - nothing, whole - nothing, "The subspace's gain")
        return self.check("Share of its gain that is left where real texts differ", left, _NOT_DORMANT, is_share=True)


@experiment.claim("variable", "A small part of the model holds each variable")
def holds(run: Record, bar: float = HOLDS_IT, margin: float = _MARGIN) -> Iterator[Check]:
    """Over {bar:.0%} of swaps give their target, which is over {margin:points} more than each control does. As the top
    answer it is under {margin:points} behind the real text, and swaps that should change nothing lose under that too.
    """
    for each in Tested.each(run):
        each.require_telling_pairs()
        yield each.check("Share of the swaps that give their target", each.accuracy, bar, is_share=True)
        yield from map(each.lead_over, each.controls)
        if (top := each.score(each.itself, "top")) and (real := each.score(REAL, "top")):
            yield each.check("How often its target is on top, minus the real text's rate", top.minus(real), -margin)
        if each.accuracy.value > bar:
            yield each.leaves_idle_swaps_alone()
            yield from [each.is_not_dormant()] if each.score(NATURAL) else []


@experiment.claim("variable-learnt", "Training put it there")
def learnt(run: Record, margin: float = _MARGIN) -> Iterator[Check]:
    """It leads a fit on random weights by over {margin:points}."""
    for each in Tested.working(run):
        if each.itself == "the heads":
            raise DoesNotApply("Whole heads are swapped, so nothing is fitted that could do the model's work.")
        if each.itself == "the features":
            raise DoesNotApply("A dictionary fits only its own model, so none can be searched on random weights.")
        yield each.lead_over(UNTRAINED)


@experiment.claim("variable-alone", "It holds little else of the answer")
def alone(run: Record, margin: float = _MARGIN) -> Iterator[Check]:
    """Swaps that should change nothing lose under {margin:points}."""
    return map(Tested.leaves_idle_swaps_alone, Tested.working(run))


@experiment.claim("variable-computed", "It holds the variable's value, and not its inputs", figure="variable-inputs")
def computed(run: Record, bar: float = _SEPARABLE) -> Iterator[Check]:
    """No input can be swapped alone in that place in as many as {bar:.0%} of pairs."""
    working = Tested.working(run)
    if not any(each.inputs for each in working):
        raise DoesNotApply("This takes a hypothesis with a variable that has two inputs.")
    for each in working:
        for name, share in each.inputs.items():
            yield each.check(f"Share of the swaps of {name} alone that work", share, bar, above=False, is_share=True)


def _place(each: Tested) -> str:
    first, *others = parts = each.parts
    if isinstance(first, Subspace):
        return f"{'one direction' if first.rank == 1 else f'{first.rank} directions'} of {first.component}"
    noun = each.itself.removeprefix("the ")
    listed = f" ({', '.join(parts)})" if len(parts) <= 8 else ""
    return f"{len(parts)} {noun}{listed}" if others else f"the {noun[:-1]} {first}"


def _verdict_in_words(each: Tested) -> str:
    said = (
        f"The {'' if each.name == 'variable' else 'variable '}{each.name} was {'' if each.is_found else 'not '}found."
    )
    if top := each.score(each.itself, "top"):
        said += f" Swapping {_place(each)} makes the predicted answer the top one in {top.percent()} of {top.n} pairs."
    else:
        said += f" Swapping {_place(each)} favours the predicted answer in {each.accuracy.percent()} of pairs."
    if each.holds == "inputs":
        said += f" But that place holds its inputs, {' and '.join(each.inputs)}, and not what is computed from them."
    judged = experiment.claims[0].verdict(each.run)
    failed = [own for own, check in zip(judged.evidence, judged.checks, strict=False) if check.outcome != "supported"]
    return said if each.is_found else f"{said} {(failed or judged.evidence)[0]}"


@experiment.finding
def what_was_found(run: Record) -> Iterator[str | Finding]:
    tested = Tested.each(run)
    yield Finding(" ".join(map(_verdict_in_words, tested)), tested[0].accuracy, weight=2)
    for each in tested:
        closest = max(each.controls, key=lambda name: each.outcomes(name).mean())
        said = (
            f"For “{each.name}”, {each.accuracy.value:.0%} of the swaps give the answer that the hypothesis predicts. "
        )
        said += f"The best control, {closest}, gets {each.outcomes(closest).mean():.0%}."
        if real := each.real_text:
            said += f" Untouched, the model answers {real.percent()} of the texts right."
        if means := each.score(MEANS):
            said += f" With no fit, a difference of means gives {means.value:.0%}."
        yield Finding(said, each.accuracy, weight=1)
        if each.inputs:
            listed = ", ".join(f"{name} in {share.percent()}" for name, share in each.inputs.items())
            yield Finding(
                f"In the same place, a swap of one input alone works for {listed}.",
                figure="variable-inputs",
                doubt=2 * (each.holds != "value"),
            )
        elif each.is_found:
            yield Finding(
                f"Those parts may only pass on the tokens from which “{each.name}” is worked out, since a swap of "
                "those tokens would pass this test too.",
                doubt=1,
            )


@experiment.finding
def at_other_widths(variable_widths: DataFrame) -> str:
    by_width = variable_widths.groupby("width")["right"]
    listed = (f"{Estimate.proportion(own).percent()} at width {width}" for width, own in by_width)
    return f"With no new search, it gives {', '.join(listed)}."


@experiment.figure
def beside_the_controls(run: Record) -> Figure:
    tables = []
    for each in Tested.each(run):
        roles = (
            dict.fromkeys(each.controls, "should be low")
            | dict.fromkeys((IDLE, REAL), "should be high")
            | {each.itself: "the result"}
        )
        table = summarise(each.rows, ["swapped"], "right").assign(variable=each.name)
        table["role"] = table["swapped"].map(roles).fillna("for comparison")
        # The result comes first, and then the control that is closest to it.
        tables.append(table.sort_values(["role", "value"], ascending=False))
    table = pd.concat(tables)
    caption = (
        "The model is frozen. A swap gives its target if that whole answer is the top one, or in pairs with foils, if "
        "it beats them. For the real text, and for swaps that should change nothing, the target is the base's own "
        f"answer. {sample_sizes(table, 'test pairs')}."
    )
    colours = {"the result": "blue", "should be low": "red", "should be high": "green", "for comparison": "grey"}
    chart = dots(table, "swapped", "role", "swaps that give their target", panel="variable", fixed=colours)
    return Figure("variable", "Each variable beside its controls", caption, table, chart)


@experiment.figure
def inputs_alone(variable_inputs: DataFrame) -> Figure:
    table = summarise(variable_inputs, ["variable", "input"], "right")
    caption = (
        "A place that holds only a computed value cannot have one of its inputs swapped alone. Each input has a fit of "
        f"its own, in the heads, neurons or component that was found. {sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table, "input", None, "swaps that give their target", rule=_SEPARABLE, panel="variable")
    return Figure("variable-inputs", "Can its inputs be swapped apart?", caption, table, chart)


def _figures(each: Tested) -> dict[str, Any]:
    first = each.parts[0]
    accuracy, low, high, n = each.accuracy
    top = each.score(each.itself, "top")
    return {
        **{"found": each.is_found, "parts": list(map(str, each.parts))},
        **({"component": first.component, "rank": first.rank} if isinstance(first, Subspace) else {}),
        **{"accuracy": accuracy, "low": low, "high": high, "n": n},
        "top_answer": top and top._asdict(),
        "real_text": each.real_text and each.real_text._asdict(),
        "controls": each.rows.groupby("swapped", sort=False)["right"].mean().drop(each.itself).to_dict(),
        "inputs": {name: share.value for name, share in each.inputs.items()},
        "holds": each.holds,
    }


@experiment.json
def figures_of_each_variable(run: Record) -> dict[str, Any]:
    """A run with one variable also has that one's figures at the top."""
    variables = {each.name: _figures(each) for each in Tested.each(run)}
    rows = run.rows("variable_widths")
    return {
        **(next(iter(variables.values())) if len(variables) == 1 else {}),
        "found": all(each["found"] for each in variables.values()),
        "variables": variables,
        "widths": rows.groupby("width")["right"].mean().rename(str).to_dict() if len(rows) else {},
    }
