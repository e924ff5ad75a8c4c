"""Do borrows go the way that carries do, and would another seed or prompt have said the same?

Both questions run the core of the study again, with one thing changed. A difference's rows join those of sums. The rows
of another seed or prompt go to tables of their own, so nothing else in the run sees them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import methodcaller
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import Check, Estimate, Experiment, Figure, Finding, NoEvidence, Record, Unit
from carrylens.addition import CarryHeads, Sums

_SEEDS = [f"seed {letter}" for letter in "ABCD"]
_TEMPLATES = {
    "a bare sum": "{x} + {y} = ",
    "a question": "Q: What is {x} plus {y}?\nA: ",
    "a word problem": "A shop sold {x} pens in May and {y} in June. The total number of pens sold is ",
}
_CLAIMS = ("depth", "few-heads", "lean", "staircase", "modular")
_VARIED = ("behaviour", "fixed_width", "effects", "confirmation", "together", "staircase", "ablation")


def _core(run: Record | Sums) -> dict[str, Experiment]:
    return {each.name: each for each in run.kind.experiments if each.is_core}


def _on_differences(study: Sums) -> list[Experiment]:
    return [each for name, each in _core(study).items() if name != "together" and each.is_among(study.parts)]


def _fewer(study: Sums) -> dict[str, Any]:
    """Return the sizes of the study of differences, which is smaller than that of sums."""
    sizes = {name: size for each in _on_differences(study) for name, size in each.sized(replace(study, op="-")).items()}
    if lengths := {int(digits): count for digits, count in sizes.get("lengths", {}).items()}:
        sizes["lengths"] = {
            digits: max(2, count // 2) for digits, count in lengths.items() if digits <= max(10, min(lengths))
        }
    shallow = [depth for depth in sizes["behaviour_depths"] if depth <= 6]
    return sizes | {"behaviour_depths": shallow, "groups": sizes["groups"][:2], "ablation_depths": [1]}


def _differences(sizes: Any, study: Sums) -> Iterator[Unit]:
    for each in _on_differences(study):
        for unit in each.listed(vars(sizes), replace(study, op="-")):
            yield unit.again(lambda run: run.of(op="-"))


subtraction = Experiment(
    "subtraction",
    "Subtraction",
    "Do borrows go the same way?",
    parts={"subtraction": "a smaller study of borrows"},
    sizes=_fewer,
    units=_differences,
)


@subtraction.finding
def borrowing_head(run: Record, heads: CarryHeads) -> str:
    heads.require_able()
    differences = run.of(op="-")
    borrows: Any = differences.heads
    if not borrows.is_able:
        return (
            f"The model cannot subtract reliably: with a borrow one column away, {borrows.skill.percent()} of first "
            "digits are right."
        )
    if not borrows.reliable():
        return "In subtraction no head moves the borrow reliably."
    own = borrows.tested(borrows.lead())
    sentence = f"In subtraction the borrow goes through {borrows.lead()}, {borrows.size(own)}"
    for head in heads.reliable()[:1]:
        if head == borrows.lead():
            sentence += ": the same head as in addition"
        elif len(other := borrows.tested(head)):
            is_clear = Estimate.mean(own["effect"].to_numpy() - other["effect"].to_numpy()).low > 0
            sentence += (
                f". Addition's {head} moves it by {borrows.size(other)}, which is "
                f"{'' if is_clear else 'not '}clearly less"
            )
    ablated = _core(run)["ablation"].results("findings", differences)
    return " ".join([f"{sentence}.", *(getattr(each, "sentence", each) for each in ablated)])


@subtraction.figure
def the_same_figures(run: Record) -> Iterator[Figure]:
    for figure in (figure for each in _core(run).values() for figure in each.results("figures", run.of(op="-"))):
        yield replace(figure, name=f"subtraction-{figure.name}", title=f"{figure.title} (borrows)")


@subtraction.claim(
    "borrow", "Ablation acts alike in subtraction", "Figure 6: one example, without a score", "subtraction-ablation"
)
def acts_alike(run: Record) -> Iterable[Check]:
    """As `modular`, on differences."""
    return _core(run)["ablation"].claims[0].checks(run.of(op="-"))


def _quick(study: Sums) -> Sums:
    """Return the small study that each other seed and prompt gets."""
    scope = replace(
        study.scope, depths=(1, 4), lengths=(study.length_near(5),), sums=study.scope.sums or 48, force=False
    )
    return replace(study, preset="quick", scope=scope, parts=(), plans={}, calibration=None, begun={})


def _at_depth_1(study: Sums) -> dict[str, Any]:
    sizes = {name: size for each in _core(study).values() for name, size in each.sized(_quick(study)).items()}
    return sizes | {name: [1] for name in ("behaviour_depths", "groups", "ablation_depths")}


def _variants(sizes: Any, study: Sums) -> Iterator[Unit]:
    for number, variant in enumerate([*_SEEDS, *_TEMPLATES]):
        # The prompts meet the first seed's problems, so that only the prompt differs.
        own = _quick(study).reseeded(variant if variant in _SEEDS else _SEEDS[0])
        wanted = (*_VARIED, "plans", "answers") if variant in _SEEDS and "repairs" in study.parts else _VARIED
        for unit in (
            unit for each in _core(study).values() for unit in each.listed(vars(sizes), own) if unit.table in wanted
        ):
            again = unit.again(
                methodcaller("variant", variant), str(number), _TEMPLATES.get(variant, ""), variant=variant
            )
            yield replace(
                again, table=f"varied_{unit.table}", reads=tuple(f"varied_{table}" for table in unit.reads or ())
            )


robustness = Experiment(
    "robustness",
    "Robustness",
    "Would another seed or prompt say the same?",
    needs_skill=True,
    parts={"robustness": "the core of the study again, under other seeds and prompts"},
    sizes=_at_depth_1,
    units=_variants,
)


@robustness.finding
def leads_again(run: Record, lead: str) -> Iterator[str | Finding]:
    run.some("varied_behaviour")
    found: dict[str, Any] = {name: variant.heads for name, variant in run.variants().items()}
    seeds, prompts = (sum(found[name].reliable()[:1] == [lead] for name in names) for names in (_SEEDS, _TEMPLATES))
    yield Finding(
        f"{lead} leads again in {seeds} of {len(_SEEDS)} other seeds, and under {prompts} of {len(_TEMPLATES)} "
        "other prompts.",
        figure="robustness",
        doubt=2,
    )
    if lost := [f"{name} ({found[name].skill.percent()})" for name in _TEMPLATES if not found[name].is_able]:
        yield Finding(
            f"The result depends on the prompt. With {' or '.join(lost)}, the share of first digits that are right is "
            "not clearly above the 50% of ignoring the carry.",
            figure="robustness",
            doubt=4,
        )
    paper, redirect = (gain_over_seeds(run, repair) for repair in ("paper", "redirect"))
    yield (
        f"With heads chosen anew in each of {paper.n} seeds, the paper's repair changes "
        f"{run.rows('varied_answers')['length'].iloc[0]}-digit sums by {paper.points()}, and redirect by "
        f"{redirect.points()}. These intervals include the choice of heads."
    )


def gain_over_seeds(run: Record, repair: str) -> Estimate:
    """Return a repair's gain. Each seed has heads and problems of its own, so their spread holds the chance in both."""
    seeds = []
    for variant in run.variants().values():
        if len(before := variant.rows("answers", repair="none")):
            # A seed that found no reliable head has no plan, and gains nothing.
            after = variant.rows("answers", repair=repair)
            seeds.append(((before if after.empty else after)["correct"], before["correct"]))
    if len(seeds) < 2:
        raise NoEvidence("Fewer than two other seeds decoded any sums.")
    pooled = Estimate.paired(*map(pd.concat, zip(*seeds, strict=True)))
    return pooled.over_seeds([after.mean() - before.mean() for after, before in seeds])


def _leader(heads: Any) -> str:
    if not heads.reliable():
        return "no reliable head" if heads.is_able else "cannot carry"
    return f"{heads.lead()}, {100 * heads.effect(heads.lead()).value:+.0f} points"


@robustness.figure
def verdicts_by_variant(run: Record, varied_behaviour: DataFrame) -> Figure:
    claims = [claim for each in _core(run).values() for claim in each.claims if claim.name in _CLAIMS]
    table = DataFrame(
        {"variant": name, "leading head": _leader(variant.heads)}
        | {
            claim.name: claim.verdict(variant).verdict if variant.heads.is_able else "does not apply"
            for claim in claims
        }
        for name, variant in run.variants().items()
    )
    prompts = "; ".join(f"{name} is {template!r}" for name, template in _TEMPLATES.items())
    caption = (
        "Each row searches for its own heads at depth 1, names the leader with its effect on test pairs, and judges "
        f"the claims that so small a study can reach. The seeds keep this study's prompt. Of the others, {prompts}."
    )
    return Figure("robustness", "The leading head and the verdicts, by seed and prompt", caption, table)
