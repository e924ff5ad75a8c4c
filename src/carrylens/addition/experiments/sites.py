"""Do other activations than the value carry, and do the MLPs act through the heads? (The paper's Figures 12 to 15.)"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    Estimate,
    Experiment,
    Figure,
    Heads,
    NoEvidence,
    Record,
    curves,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import CarryHeads, Sums

experiment = Experiment(
    "sites",
    "Other sites",
    "Do other activations carry too?",
    needs_skill=True,
    parts={
        "sites": "patches of queries, keys, head outputs and blocks, and the MLPs' path through the top heads",
        "last-token": "patches at the last token, of the residual stream and of whole KV groups",
    },
)
_RIVALS = ("query", "key", "head", "attention")
_BLOCKS = ("attention", "mlp", "residual")
_PLACES = {
    "sites": list(product([*_RIVALS, "mlp"], ["digit"])),
    "last-token": [("value-group", "digit"), ("residual", "digit"), *product(["query", "head", *_BLOCKS], ["last"])],
}
_AT = {"digit": "at the changed digit", "last": "at the last token"}
_LEADERS = 3


def _each_place(study: Sums, method: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield each site and place, with its method. A curve over the layers needs every value exact.

    Its units have keys of their own, since a folder may gain it.
    """
    places = [place for part, listed in _PLACES.items() if part in study.parts for place in listed]
    for site, at in dict.fromkeys([*places, ("head", "last")]):
        if "last-token" in study.parts and method != "exact" and site in _BLOCKS:
            yield f"{site}-{at}-exact", site, at, "exact"
        else:
            yield f"{site}-{at}", site, at, method


def _searches(study: Sums, method: str, site_pairs: int) -> Iterator[tuple[Any, ...]]:
    for key, site, at, how in _each_place(study, method):
        for case in study.in_units(key, range(site_pairs), study.PAIRS_IN_A_UNIT if how == "exact" else site_pairs):
            yield *case, site, at, how


@experiment.table(
    each=_searches, cost=7, method="Queries, keys, head outputs and whole blocks were patched as values were."
)
def sites(chosen: list[int], site: str, at: str, how: str, study: Sums, site_pairs: int) -> DataFrame:
    return study.patch(study.draw("find", site_pairs).select(chosen), site=site, at=at, method=how, candidates=_LEADERS)


@experiment.table(each=_each_place)
def sites_confirmation(site: str, at: str, _: str, study: Sums, sites: DataFrame, pairs: int) -> DataFrame:
    best = Heads.ranking(sites.query("site == @site and `at` == @at"))[:1]
    return study.patch(study.draw("test", pairs), best, site=site, at=at)


def _for_the_mlps(study: Sums, method: str) -> Iterator[tuple[str]]:
    for key, site, at, _ in _each_place(study, method):
        if (site, at) == ("mlp", "digit"):
            yield (key.replace("-digit", ""),)


@experiment.table(each=_for_the_mlps, cost=4)
def mediation(study: Sums, heads: CarryHeads, sites: DataFrame, pairs: int) -> DataFrame:
    """Patch the leading MLPs as they are, for the total effect, and with the top heads' outputs held, for the rest."""
    mlps = sorted(Heads.ranking(sites.query("site == 'mlp' and `at` == 'digit'"))[:_LEADERS], key=Component.parse)
    task = study.draw("test", pairs)
    return pd.concat(
        study.patch(task, mlps, site="mlp", frozen=frozen) for frozen in ([], heads.to_edit(1, study.force))
    )


@experiment.finding
def strongest(run: Record, lead: str, sites_confirmation: DataFrame) -> Iterator[str]:
    rivals = sites_confirmation.query("`at` == 'digit' and site in @_RIVALS").groupby("site")["effect"]
    for effect, site in sorted((Estimate.change(own), site) for site, own in rivals)[-1:]:
        yield (
            "Of the queries, keys and attention outputs at the changed digit, the strongest patch is at the "
            f"{site} site, and moves the carry by {effect.points()}."
        )
    effect = Estimate.change(run.some("sites_confirmation", site="head", at="last")["effect"])
    yield (
        "At the changed digit, a query or an output can reach the answer only through a later layer. At the last "
        f"token, the best head's output moves the carry by {effect.points()}."
    )


@experiment.figure
def best_of_each_site(heads: Heads, lead: str, sites_confirmation: DataFrame) -> Figure:
    rows = Heads.named(pd.concat([heads.tested(lead), sites_confirmation])).replace({"at": _AT})
    table = summarise(
        rows.assign(site=rows["site"] + " (" + rows["part"] + ")"), ["at", "site"], "effect", Estimate.change
    )
    caption = (
        "For each kind of activation, the head or layer that led on the finding pairs, patched on fresh ones at depth "
        f"1. {sample_sizes(table, 'test pairs')}. The paper's Figures 14 and 15."
    )
    chart = dots(table, "site", None, "effect", unit="points", shares=False, rule=0, panel="at")
    return Figure("sites", "Other activations than the value", caption, table, chart)


@experiment.figure
def layer_by_layer(lead: str, sites: DataFrame) -> Figure:
    rows = sites[sites["site"].isin(_BLOCKS)].groupby(["site", "at"]).filter(lambda own: own["exact"].all())
    table = summarise(
        rows.assign(patch=rows["site"].str.cat(rows["at"].replace(_AT), " ")),
        ["patch", "layer"],
        "effect",
        Estimate.change,
    )
    caption = (
        "Exact patches of a whole block's output, or of a layer's input (residual). The carry leaves the digit "
        f"where the residual's two curves cross. {sample_sizes(table, 'finding pairs')}."
    )
    return Figure(
        "layers",
        "Whole blocks, layer by layer",
        caption,
        table,
        curves(table, "layer", "patch", "effect", unit="points", shares=False),
    )


@experiment.figure
def through_the_heads(lead: str, mediation: DataFrame) -> Figure:
    held = mediation["frozen"].map(lambda heads: f"with {heads} frozen" if heads else "total effect")
    table = summarise(Heads.named(mediation).assign(path=held), ["part", "path"], "effect", Estimate.change)
    caption = (
        "The leading MLPs patched at the changed digit, then again with the top heads' outputs held at the "
        "base's. The gap is the indirect effect through those heads. MLP 0 acts as a part of the embedding. "
        f"{sample_sizes(table, 'fresh test pairs')}. The paper's Figure 13."
    )
    chart = dots(table, "part", "path", "effect", unit="points", shares=False, rule=0)
    return Figure("mediation", "Do the MLPs act through the heads?", caption, table, chart)


@experiment.claim(
    "only-values",
    "At the changed digit, only the value vectors matter",
    "Section 3.2 and Appendix A: maps without a visible effect, and no figure",
)
def only_values(run: Record, lead: str, bar: float = 0.25) -> Iterator[Check]:
    """The best query, key, head and attention patches each have under {bar:.0%} of the lead head's effect. Only the
    key's can easily fail.
    """
    for site in _RIVALS:
        rival = run.some("sites_confirmation", site=site, at="digit")["effect"]
        share = Estimate.ratio(rival, run.heads.tested(lead)["effect"], "The value patch's effect")
        doubt = "" if site == "key" else " (this can hardly fail, since it acts only through later layers' values)"
        what = f"Best {site} patch at the changed digit, as a share of the best value patch{doubt}"
        yield Check(what, share, bar, above=False, is_share=True, no_effect=1)


@experiment.claim(
    "mlps", "The MLPs act through those heads", "Appendix A: the effect falls to an insignificant level", "mediation"
)
def mlps_act_through_heads(heads: CarryHeads, lead: str, mediation: DataFrame, bar: float = 0.5) -> Check:
    """Freezing the top heads removes over {bar:.0%} of the leading MLPs' effect, leaving out MLP 0.

    MLP 0 is in effect the embedding, so patching it is changing the digit.
    """
    heads.require_reliable(mediation["frozen"], "patch of the MLPs")
    if (rows := mediation.query("layer > 0")).empty:
        raise NoEvidence("This run has no patch of an MLP after the first.")
    total, left = (
        rows[(rows["frozen"] != "") == held].groupby(["base", "source"])["effect"].sum() for held in (False, True)
    )
    layers = " and ".join(map(str, rows["layer"].unique()))
    what = f"Share of the effect of MLP {layers} that goes with {rows['frozen'].max().replace(' ', ' and ')} frozen"
    return Check(what, Estimate.ratio(total - left, total, "The MLPs' effect"), bar, is_share=True, no_effect=0)
