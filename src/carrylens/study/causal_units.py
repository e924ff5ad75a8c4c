"""The units of the paper's appendices A and B, and of what the paper leaves confounded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import pandas as pd

from carrylens.arithmetic.problem import Pair
from carrylens.arithmetic.sampling import balanced_problems, both_kinds, carry_pairs
from carrylens.engine.contrast import Place
from carrylens.engine.settings import PAPER_PREFIXES, SITES_WITHOUT_HEADS, Prompting
from carrylens.engine.sweep import VALUE, sweep
from carrylens.experiments.looks import looks
from carrylens.experiments.states import states
from carrylens.experiments.tracing import effects_table
from carrylens.heads import Head
from carrylens.progress import Advance, part_of
from carrylens.repair.settings import TOP
from carrylens.study.carry_units import behaviour_unit, map_units, patch_each
from carrylens.study.evidence import SHORTLIST, found_heads, ranked
from carrylens.study.settings import Sizes
from carrylens.study.units import MAPS, Bench, Unit

_AT_THE_DIGIT = [Place("query"), Place("key"), Place("head"), Place("attention"), Place("mlp")]
_FURTHER = [Place("value-group"), Place("residual")]
_FURTHER += [Place("query", "last"), Place("head", "last"), Place("attention", "last"), Place("mlp", "last")]
_FURTHER += [Place("residual", "last")]
_GRID_DEPTHS, _GRID_WIDTHS = (1, 2, 3, 4), (5, 8, 12)
_PROMPT_PAIRS, _PROMPT_CANDIDATES = 8, 3


def causal_units(sizes: Sizes, seed: int) -> Iterator[Unit]:
    finding = carry_pairs(1, sizes.site_pairs, "find", seed)
    testing = carry_pairs(1, sizes.pairs, "test", seed)
    places = _AT_THE_DIGIT * ("sites" in sizes.parts) + _FURTHER * ("last-token" in sizes.parts)
    for place in places:
        # A curve over the layers needs every value exact; only the costlier presets draw one.
        whole_curve = place.site in SITES_WITHOUT_HEADS and "last-token" in sizes.parts
        key = f"{place.site}-{place.at}"
        yield from map_units("sites", key, finding, place, "exact" if whole_curve else sizes.method, SHORTLIST)
        label, run = f"Confirming the {place.site} site", partial(_confirm_site, testing, place)
        yield Unit("sites_confirmation", key, label, len(testing) * 17, run, reads=("sites",))
    if "sites" in sizes.parts:
        label = "Patching MLPs with the top heads frozen"
        yield Unit("mediation", "mlp", label, len(testing) * 60, partial(_mediation, testing), reads=("sites", *MAPS))
    if "states" in sizes.parts:
        train, test = balanced_problems(sizes.states, "tune", seed), balanced_problems(sizes.states, "test", seed)
        label, cost = "Probing the last token", sizes.states * 45
        yield Unit("states", "all", label, cost, lambda bench, _: states(bench.engine, train, test, seed), reads=())
    if "confounds" in sizes.parts:
        yield from _confound_units(sizes, seed, testing)


def _confound_units(sizes: Sizes, seed: int, testing: Sequence[Pair]) -> Iterator[Unit]:
    for depth in _GRID_DEPTHS:
        for width in _GRID_WIDTHS:
            yield behaviour_unit("grid", f"{depth}-{width}", both_kinds(depth, sizes.behaviour, "test", seed, width))
    controls = carry_pairs(1, sizes.pairs, "test", seed, control=True)

    def control(bench: Bench, advance: Advance) -> pd.DataFrame:
        return patch_each(bench, controls, found_heads(bench.record, 1)[:SHORTLIST], VALUE, advance)

    def look(bench: Bench, _: Advance) -> pd.DataFrame:
        return looks(bench.engine, testing, found_heads(bench.record, 1)[:SHORTLIST])

    yield Unit("control_patch", "all", "Patching a digit that keeps the carry", len(controls) * 16, control, reads=MAPS)
    yield Unit("looks", "all", "Attention with and without a carry", len(testing) * 16, look, reads=MAPS)
    pairs = carry_pairs(1, min(sizes.pairs, max(_PROMPT_PAIRS, sizes.site_pairs // 3)), "find", seed)
    for number, prefix in enumerate(PAPER_PREFIXES):
        run = partial(_with_prefix, prefix, pairs)
        yield Unit("prompts", str(number), "Searching under each of the 18 prompts", len(pairs) * 70, run, reads=())


def _confirm_site(pairs: Sequence[Pair], place: Place, bench: Bench, advance: Advance) -> pd.DataFrame:
    best = ranked(bench.record.rows("sites", site=place.site, at=place.at))[:1]
    return patch_each(bench, pairs, best, place, advance)


def _mediation(pairs: Sequence[Pair], bench: Bench, advance: Advance) -> pd.DataFrame:
    """The leading MLPs, patched as they are (the total effect) and with the top heads' outputs held (the rest)."""
    layers: list[Head] = ranked(bench.record.rows("sites", site="mlp", at="digit"))[:SHORTLIST]
    frozen = Place("mlp", frozen=tuple(("head", head) for head in found_heads(bench.record, 1)[:TOP]))
    tables = [patch_each(bench, pairs, layers, place, part_of(advance, 0.5)) for place in (Place("mlp"), frozen)]
    return pd.concat(tables, ignore_index=True)


def _with_prefix(prefix: str, pairs: Sequence[Pair], bench: Bench, advance: Advance) -> pd.DataFrame:
    prompting = bench.engine.prompter.prompting
    template = prompting.template if "{prefix}" in prompting.template else Prompting().template
    engine = bench.engine.with_prompting(replace(prompting, template=template, prefix=prefix))
    table = effects_table(pairs, sweep(engine, pairs, candidates=_PROMPT_CANDIDATES, advance=advance), VALUE)
    return table[table["exact"]].assign(prefix=prefix)
