"""Do other activations than the value carry, and do the MLPs act through the heads? (The paper's Figures 12 to 15.)"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from carrylens.addition.arithmetic.problem import At, Pair
from carrylens.addition.arithmetic.sampling import carry_pairs
from carrylens.addition.evidence.carry import (
    CONFIRMED,
    SHORTLIST,
    able_rows,
    can_carry,
    heads_to_edit,
    held_out,
    lead_head,
    ranked,
    require_reliable,
    required_lead,
)
from carrylens.addition.settings import StudySettings
from carrylens.addition.units import map_units
from carrylens.progress import part_of
from carrylens.report.drawing import POINTS, Figure, curves, dots, sample_sizes
from carrylens.sites import Component, has_heads, place_name
from carrylens.study.claims import Check, Claim, share_of, some
from carrylens.study.experiment import Experiment, Sizes, Unit, Work
from carrylens.study.intervals import Estimate, mean_change, summarise
from carrylens.study.record import Record

_PLACES: dict[str, list[tuple[str, At]]] = {
    "sites": [(site, "digit") for site in ("query", "key", "head", "attention", "mlp")],
    "last-token": [
        ("value-group", "digit"),
        ("residual", "digit"),
        *((site, "last") for site in ("query", "head", "attention", "mlp", "residual")),
    ],
}
_RIVALS = ("query", "key", "head", "attention")
_RIVAL_AT_THE_END: tuple[str, At] = ("head", "last")
_AT = {"digit": "at the changed digit", "last": "at the last token"}


def sizes(study: StudySettings) -> dict[str, Any]:
    usual = study.by_preset(12, 24, 100)
    return {"pairs": study.pairs, "method": study.method, "site_pairs": min(usual, study.scope.pairs or usual)}


def units(sizes: Sizes, study: StudySettings) -> Iterator[Unit]:
    finding = carry_pairs(1, sizes.site_pairs, "find", study.seed, group=study.group)
    testing = carry_pairs(1, sizes.pairs, "test", study.seed, group=study.group)
    # A curve over the layers needs every value exact. Its units have keys of their own, since a folder may gain it.
    suffix = "-exact" if "last-token" in study.parts and sizes.method != "exact" else ""
    places = [place for part, listed in _PLACES.items() if part in study.parts for place in listed]
    for site, at in dict.fromkeys([*places, _RIVAL_AT_THE_END]):
        is_curve = suffix and not has_heads(site)
        key = f"{site}-{at}{suffix if is_curve else ''}"
        yield from map_units("sites", key, finding, "exact" if is_curve else sizes.method, SHORTLIST, site, at)
        run = partial(_confirm, testing, site, at)
        label = f"Confirming the {site} site"
        yield Unit("sites_confirmation", run, key=key, label=label, cost=len(testing) * 17)
    if "sites" in study.parts:
        label = "Patching MLPs with the top heads frozen"
        run = partial(_mediation, testing, study)
        yield Unit(
            "mediation",
            run,
            key=f"mlp{suffix}",
            label=label,
            cost=len(testing) * 60,
            only_if=lambda record: bool(heads_to_edit(record, 1, study.force)),
        )


def _confirm(pairs: Sequence[Pair], site: str, at: At, work: Work) -> pd.DataFrame:
    best = ranked(work.record.rows("sites", site=site, at=at))[:1]
    return work.model.sums.patch(pairs, best, site=site, at=at, advance=work.advance)


def _mediation(pairs: Sequence[Pair], study: StudySettings, work: Work) -> pd.DataFrame:
    """Patch the leading MLPs as they are (the total effect) and with the top heads' outputs held (the rest)."""
    layers = sorted(ranked(work.record.rows("sites", site="mlp", at="digit"))[:SHORTLIST])
    heads = [Component("head", *head) for head in heads_to_edit(work.record, 1, study.force)]
    patch = partial(work.model.sums.patch, pairs, layers, site="mlp", advance=part_of(work.advance, 0.5))
    return pd.concat([patch(), patch(frozen=heads)], ignore_index=True)


def figures(record: Record) -> Iterator[Figure]:
    if (head := lead_head(record, 1)) is None or (rows := record.rows("sites_confirmation")).empty:
        return
    rows = pd.concat([held_out(record, 1, head), rows])
    names = [f"{row.site} ({place_name(row.site, row.layer, row.head)})" for row in rows.itertuples()]
    table = summarise(rows.assign(site=names, at=rows["at"].map(_AT)), ["at", "site"], "effect", mean_change)
    caption = (
        "For each kind of activation, the head or layer that led on the finding pairs, patched on fresh ones at depth "
        f"1. {sample_sizes(table, 'test pairs')}. The paper's Figures 14 and 15."
    )
    chart = dots(table.assign(depth="1"), "site", "depth", "effect", unit=POINTS, shares=False, rule=0, panel="at")
    yield Figure("sites", "Other activations than the value", caption, table, chart)

    rows = record.rows("sites")
    rows = rows[~rows["site"].map(has_heads)].groupby(["site", "at"]).filter(lambda part: part["exact"].all())
    if not rows.empty:
        table = summarise(
            rows.assign(patch=rows["site"] + " " + rows["at"].map(_AT)), ["patch", "layer"], "effect", mean_change
        )
        caption = (
            "Exact patches of a whole block's output, or of a layer's input (residual). The carry leaves the digit "
            f"where the residual's two curves cross. {sample_sizes(table, 'finding pairs')}."
        )
        chart = curves(table, "layer", "patch", "effect", unit=POINTS, shares=False)
        yield Figure("layers", "Whole blocks, layer by layer", caption, table, chart)

    if not (rows := record.rows("mediation")).empty:
        held = rows["frozen"].map(lambda heads: f"with {heads} frozen" if heads else "total effect")
        table = summarise(
            rows.assign(mlp="MLP " + rows["layer"].astype(str), path=held), ["mlp", "path"], "effect", mean_change
        )
        caption = (
            "The leading MLPs patched at the changed digit, then again with the top heads' outputs held at the "
            f"base's. The gap is the indirect effect through those heads. MLP 0 acts as a part of the embedding. "
            f"{sample_sizes(table, 'fresh test pairs')}. The paper's Figure 13."
        )
        chart = dots(table, "mlp", "path", "effect", unit=POINTS, shares=False, rule=0)
        yield Figure("mediation", "Do the MLPs act through the heads?", caption, table, chart)


def findings(record: Record) -> Iterator[str]:
    rows = record.rows("sites_confirmation", at="digit")
    if lead_head(record) and not rows.empty and not (rows := rows[rows["site"].isin(_RIVALS)]).empty:
        effect, site = max((mean_change(part["effect"]), site) for site, part in rows.groupby("site"))
        yield (
            "Of the queries, keys and attention outputs at the changed digit, the strongest patch is at the "
            f"{site} site, and moves the carry by {effect.points()}."
        )
    if lead_head(record) and not (rows := record.rows("sites_confirmation", site="head", at="last")).empty:
        yield (
            "At the changed digit, a query or an output can reach the answer only through a later layer. At the last "
            f"token, the best head's output moves the carry by {mean_change(rows['effect']).points()}."
        )


def _only_values(record: Record) -> list[Check]:
    value = held_out(record, 1, required_lead(record))["effect"]
    checks = []
    for site in _RIVALS:
        rows = able_rows(record, "sites_confirmation", f"patch of the {site} site", site=site, at="digit")
        what = f"Best {site} patch at the changed digit, as a share of the best value patch"
        if site != "key":
            what += " (this can hardly fail, since it acts only through later layers' values)"
        checks.append(
            Check(what, share_of(rows["effect"], value, "The value patch's effect"), 0.25, False, True, no_effect=1)
        )
    return checks


def _share_through_heads(rows: pd.DataFrame) -> Estimate:
    """Return the share of these MLPs' summed effect that goes when the heads are held."""
    total, left = (
        rows[(rows["frozen"] != "") == frozen].groupby(["base", "source"])["effect"].sum() for frozen in (False, True)
    )
    return share_of(total - left, total, "The MLPs' effect")


def _mlps_act_through_heads(record: Record) -> list[Check]:
    required_lead(record)
    rows = able_rows(record, "mediation", "MLP patch")
    require_reliable(record, rows["frozen"], "patch of the MLPs")
    # MLP 0 is in effect the embedding, so patching it is changing the digit.
    later = some(rows[rows["layer"] > 0], "patch of an MLP after the first")
    layers = " and ".join(map(str, later["layer"].unique()))
    frozen = later["frozen"].max().replace(" ", " and ")
    what = f"Share of the effect of MLP {layers} that goes with {frozen} frozen"
    return [Check(what, _share_through_heads(later), 0.5, is_share=True, no_effect=0)]


EXPERIMENT = Experiment(
    name="sites",
    title="Other sites",
    question="Do other activations carry too?",
    tables=("sites", "sites_confirmation", "mediation"),
    needs=CONFIRMED,
    only_if=can_carry,
    parts={
        "sites": "patches of queries, keys, head outputs and blocks, and the MLPs' path through the top heads",
        "last-token": "patches at the last token, of the residual stream and of whole KV groups",
    },
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=(
        Claim(
            "only-values",
            "At the changed digit, only the value vectors matter",
            _only_values,
            "Section 3.2 and Appendix A: maps without a visible effect, and no figure",
            rule="The best query, key, head and attention patches each have under a quarter of the lead head's "
            "effect. Only the key's can easily fail.",
        ),
        Claim(
            "mlps",
            "The MLPs act through those heads",
            _mlps_act_through_heads,
            "Appendix A: the effect falls to an insignificant level",
            "mediation",
            rule="Freezing the top heads removes over half of the leading MLPs' effect, leaving out MLP 0.",
        ),
    ),
)
