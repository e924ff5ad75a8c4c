"""The checks that version 2 of the rules replaced. A run that began under version 1 is judged by these for good."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from carrylens.evidence.claims import Check, NoEvidence, share_of
from carrylens.evidence.intervals import difference, mean_change, proportion
from carrylens.evidence.record import Record
from carrylens.experiments import ablation, heads, lean, repairs, sites
from carrylens.experiments.behaviour import DEEP_CHAIN, able_rows, deep_rows
from carrylens.runs.experiment import Experiment


def under_its_rules(experiment: Experiment, record: Record) -> Experiment:
    if record.rules > 1:
        return experiment
    claims = [
        replace(claim, checks=_CHECKS[claim.name], figure=_FIGURES.get(claim.name, claim.figure))
        if claim.name in _CHECKS
        else claim
        for claim in experiment.claims
    ]
    return replace(experiment, claims=claims)


def _depth(record: Record) -> list[Check]:
    rows = able_rows(record, "behaviour", "behaviour table")
    drop = difference(proportion(rows[rows["depth"] == 1]["first_digit"]), proportion(deep_rows(rows)["first_digit"]))
    return [Check(f"First-digit accuracy at depth 1 minus that at depth {DEEP_CHAIN} and beyond", drop, 0.1)]


def _fading(record: Record) -> list[Check]:
    head, deepest = heads.required_lead(record), heads.traced_depths(record)[-1]
    if deepest == 1:
        raise NoEvidence("This run traced depth 1 only.")
    best = heads.found_heads(record, deepest)[0]
    effects = (mean_change(heads.held_out(record, *at)["effect"]) for at in ((1, head), (deepest, best)))
    return [Check(f"Effect of {head} at depth 1 minus that of {best} at depth {deepest}", difference(*effects), 0.0)]


def _mlps(record: Record) -> list[Check]:
    heads.required_lead(record)
    share = sites.share_through_heads(record, able_rows(record, "mediation", "MLP patch"))
    what = "Share of the leading MLPs' effect that goes when the top two heads are frozen"
    return [Check(what, share, 0.5, is_share=True)]


def _sudden(record: Record) -> list[Check]:
    head, rows = heads.required_lead(record), able_rows(record, "states", "probes")
    right = rows.pivot_table("carry", ["x", "y"], "layer").astype(float)
    rise, whole = right[head.layer] - right.get(head.layer - 1, 0.5), right.iloc[:, -1] - 0.5
    share = share_of(record, rise, whole, "The last layer's probe accuracy over chance")
    what = f"Share of the carry probe's rise over chance that comes in layer {head.layer}"
    return [Check(what, share, 0.5, is_share=True)]


_CHECKS: dict[str, Callable[[Record], Iterable[Check]]] = {
    "depth": _depth,
    "different-heads": heads.leads_at_both_depths,
    "fading": _fading,
    "lean": lambda record: lean.leans(record, "behaviour", f"depth {DEEP_CHAIN} and beyond"),
    "modular": lambda record: [ablation.loses_just_the_carry(record)],
    "reweighting": lambda record: ablation.reweighting(record, least_gain=0.0),
    "mlps": _mlps,
    "sudden": _sudden,
    "repair": repairs.gain_on_long_sums,
}
_FIGURES = {"depth": "behaviour", "fading": "confirmation", "lean": "behaviour", "sudden": "probes"}
