"""Patching on pairs of any texts."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carrylens.api.inputs import check_choice, check_sweep, warn_of_idle_freezes
from carrylens.api.results import Result
from carrylens.engine.core import Engine
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import Loading
from carrylens.engine.sites import SiteName, has_heads
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.files.text_pairs import PairsLike, TextPair, as_text_pairs, columns_of
from carrylens.model.edits import Names, as_components, as_positions
from carrylens.patching.contrast import Group, Setup
from carrylens.patching.metrics import METRICS, Metric, of_function
from carrylens.patching.pairs import Method, TokenPair, Where, counted
from carrylens.patching.sweep import Effects, exact_effects, sweep
from carrylens.progress import Advance, meter, part_of
from carrylens.report.patches import patch_figure
from carrylens.sums.opening import find_model

OwnMetric = Callable[[Any, pd.DataFrame], Any]


def patch(
    model: Any,
    pairs: PairsLike,
    *,
    site: SiteName = "head",
    at: str | int | Sequence[int] = "all",
    method: Method = "screen",
    metric: str | OwnMetric = "logit-difference",
    components: Names = (),
    together: bool = False,
    by_position: bool = False,
    freeze: Names = (),
    candidates: int = 24,
    bos: bool = False,
    encoding: str | None = None,
    tokenizer: Any = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Give each base's pass the source's activation at one component after another, and measure what that changes.

    Without `components`, they are all those of the `site`. Named ones are always patched exactly: each alone, or all
    `together`. `by_position` patches each whole layer, or each named component, at one position after another.
    The summary lists the exact values first, largest in size first.
    """
    check_sweep(site, method, candidates)
    where: Where = at if isinstance(at, str) and at in ("all", "last", "changed") else as_positions(at) or "all"  # type: ignore[assignment]
    named, frozen = (as_components(components, site) if components else ()), (as_components(freeze) if freeze else ())
    if together and not named:
        raise CarrylensError("There is nothing to patch together. Name the components, such as L9H9 L9H6.")
    if by_position and where != "all":
        raise CarrylensError("A map by position patches every position in turn. Leave out --at.")
    texts = as_text_pairs(pairs, encoding)
    name, measure = _metric(metric, texts)
    source, _ = find_model(model, tokenizer, None, loading)
    encoder = Encoder(source.tokenizer, source.context, bos)
    tokens = [_token_pair(number, pair, encoder, where, name in METRICS) for number, pair in enumerate(texts, 1)]
    setup = Setup((measure,), where, frozen)
    with open_engine(source) as engine, meter("Patching", quiet) as progress:
        every = named or tuple(engine.anatomy.components(site))
        engine.check_components(every + frozen)
        warn_of_idle_freezes(every, frozen)
        if (
            max(token for pair in tokens for answer in (*pair.targets, *pair.foils, (0,)) for token in answer)
            >= engine.anatomy.vocabulary
        ):
            raise CarrylensError(f"An answer has a token that {engine.name} lacks. Give the answers as text.")

        def measured() -> pd.DataFrame:
            groups = [named] if together else [(component,) for component in every]
            if by_position:
                layers = [tuple(each for each in every if each.layer == layer) for layer in range(engine.layers)]
                return _by_position(
                    engine, texts, tokens, setup, groups if named else layers, encoder, progress.advance
                )
            if named:
                return _rows(texts, exact_effects(engine, tokens, setup, groups, progress.advance))
            return _rows(texts, sweep(engine, tokens, setup, every, method, candidates, True, progress.advance))

        rows = engine.budget.within(measured)
    if by_position and not named:
        rows = rows.assign(component="L" + rows["layer"].astype(str), head=None)
    if name == "logit-difference" and len(whole := rows.groupby("pair")["whole"].first()) > 1 and (whole < 0).all():
        warnings.warn(
            "In every pair the target does worse after the source than after the base. The target should be the "
            "source's answer, so check the order of the columns.",
            CarrylensWarning,
            stacklevel=2,
        )
    return Result(rows.assign(metric=name), patch_figure(rows, name, is_map=not named))


def _metric(metric: str | OwnMetric, pairs: Sequence[TextPair]) -> tuple[str, Metric]:
    if callable(metric):
        try:
            inspect.signature(metric).bind("logits", "pairs")
        except TypeError as error:
            raise CarrylensError("A metric takes two arguments. Write it as metric(logits, pairs).") from error
        columns = columns_of(pairs)
        return "own", of_function(lambda logits, rows: metric(logits, columns.iloc[rows]))
    check_choice(metric, METRICS)
    for number, pair in enumerate(pairs, 1):
        if (metric != "kl" and not pair.targets) or (metric == "logit-difference" and not pair.foils):
            raise CarrylensError(
                f"Pair {number} has no {'foil' if pair.targets else 'target'}, which the metric {metric} needs. Add "
                "that column, or use the metric kl, which needs no answers."
            )
    return metric, METRICS[metric]


def _token_pair(number: int, pair: TextPair, encoder: Encoder, where: Where, reads_answers: bool) -> TokenPair:
    base, source = encoder.encode(pair.base), encoder.encode(pair.source)
    if len(base) != len(source):
        raise CarrylensError(
            f"In pair {number} the base has {len(base)} tokens and the source {len(source)}, so their positions do not "
            f"match.\n  base:   {encoder.pieces(base)}\n  source: {encoder.pieces(source)}\nReword one of them."
        )
    if base == source:
        raise CarrylensError(f"In pair {number} the base and the source are the same tokens. Change one of them.")
    if not isinstance(where, str):
        counted(where, len(base))
    targets, foils = (
        tuple(dict.fromkeys((each,) if isinstance(each, int) else encoder.answer(text, each) for each in answers))
        for text, answers in ((pair.source, pair.targets), (pair.base, pair.foils))
    )
    if targets and set(targets) == set(foils):
        raise CarrylensError(f"In pair {number} the target and the foil are the same tokens. Change one of them.")
    return TokenPair(base, source, targets, foils) if reads_answers else TokenPair(base, source)


def _by_position(
    engine: Engine,
    texts: Sequence[TextPair],
    tokens: Sequence[TokenPair],
    setup: Setup,
    groups: Sequence[Group],
    encoder: Encoder,
    advance: Advance,
) -> pd.DataFrame:
    """Texts of several lengths are lined up at their ends, and a position has only the pairs that reach it."""
    lengths = [len(pair.base) for pair in tokens]
    positions = range(lengths[0]) if len(set(lengths)) == 1 else range(-max(lengths), 0)
    pieces, parts = [encoder.pieces(pair.base) for pair in tokens], []
    for position in positions:
        reach = [index for index, length in enumerate(lengths) if length >= -position]
        here, share = replace(setup, where=(position,)), part_of(advance, 1 / len(positions))
        rows = _rows([texts[i] for i in reach], exact_effects(engine, [tokens[i] for i in reach], here, groups, share))
        pair = np.array(reach)[rows["pair"]]
        parts.append(rows.assign(pair=pair, position=position, token=[pieces[index][position] for index in pair]))
    return pd.concat(parts, ignore_index=True)


def _rows(pairs: Sequence[TextPair], effects: Effects) -> pd.DataFrame:
    """A row for each pair and group. A joint patch has no `layer` or `head` unless its components share it."""

    def about(group: Group) -> dict[str, Any]:
        heads = [each.head if has_heads(each.site) else None for each in group]
        shared: dict[str, list[Any]] = {
            "site": [each.site for each in group],
            "layer": [each.layer for each in group],
            "head": heads,
        }
        return {"component": " ".join(map(str, group))} | {
            name: values[0] if len(set(values)) == 1 else None for name, values in shared.items()
        }

    groups = pd.DataFrame(map(about, effects.groups)).astype({"layer": "Int64", "head": "Int64"})
    texts = pd.DataFrame(
        {"pair": number, "base": pair.base, "source": pair.source} for number, pair in enumerate(pairs)
    )
    texts = texts.assign(whole=effects.whole[0].double().numpy(), noise=effects.noise.double().numpy())
    rows = texts.merge(groups.assign(exact=effects.exact.numpy()), "cross")
    return rows.assign(effect=effects.change[0].flatten().double().numpy())
