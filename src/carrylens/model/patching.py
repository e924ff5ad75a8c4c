"""Patching a model on pairs of texts: their tokens, the sweep, and its table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch

from carrylens.circuits.edges import EdgeModel
from carrylens.circuits.search import Search, ends
from carrylens.engine.core import Engine
from carrylens.engine.loading import Source, open_engine
from carrylens.engine.settings import Loading
from carrylens.engine.sites import Component, has_heads
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.files.text_pairs import TextPair, columns_of
from carrylens.patching.contrast import Contrast, Group, Setup, warn_of_idle_freezes
from carrylens.patching.metrics import METRICS, Metric, of_function
from carrylens.patching.pairs import Method, TokenPair, Where, counted
from carrylens.patching.sweep import Effects, exact_effects, sweep
from carrylens.progress import Advance, meter, part_of
from carrylens.sums.opening import find_model


@dataclass(frozen=True)
class Patching:
    """The arguments of `carrylens.patch`, once they are checked."""

    site: str
    where: Where
    method: Method
    metric: str | Callable[[Any, pd.DataFrame], Any]
    named: Group
    together: bool
    by_position: bool
    frozen: Group
    candidates: int
    bos: bool
    path: tuple[str, ...]


def patch_table(
    model: Any, tokenizer: Any, loading: Loading | None, texts: Sequence[TextPair], asked: Patching, quiet: bool
) -> pd.DataFrame:
    source, _ = find_model(model, tokenizer, None, loading)
    encoder, named = Encoder(source.tokenizer, source.context, asked.bos), asked.named
    tokens = token_pairs(source, texts, asked.where, asked.metric, asked.bos)
    setup = Setup((as_metric(asked.metric, texts),), asked.where, asked.frozen)
    with open_engine(source) as engine, meter("Patching", quiet) as progress:
        if asked.path:
            return engine.budget.within(lambda: _path_rows(engine, texts, tokens, setup, asked.path))
        every = named or tuple(engine.anatomy.components(asked.site))
        engine.check_components(named + asked.frozen)
        warn_of_idle_freezes(every, asked.frozen)
        groups = [named] if asked.together else [(component,) for component in every]
        layers = [tuple(each for each in every if each.layer == layer) for layer in range(engine.layers)]
        layers = [layer for layer in layers if layer]

        def measured() -> pd.DataFrame:
            if asked.by_position:
                return _by_position(
                    engine, texts, tokens, setup, groups if named else layers, encoder, progress.advance
                )
            if named:
                return _rows(texts, exact_effects(engine, tokens, setup, groups, progress.advance))
            return _rows(
                texts, sweep(engine, tokens, setup, every, asked.method, asked.candidates, True, progress.advance)
            )

        return engine.budget.within(measured)


def token_pairs(source: Source, texts: Sequence[TextPair], where: Where, metric: object, bos: bool) -> list[TokenPair]:
    encoder = Encoder(source.tokenizer, source.context, bos)
    tokens = [_token_pair(number, pair, encoder, where, not callable(metric)) for number, pair in enumerate(texts, 1)]
    answered = {token for pair in tokens for answer in pair.targets + pair.foils for token in answer}
    if max(answered, default=0) >= source.config.get_text_config().vocab_size:
        raise CarrylensError(f"An answer has a token that {source.name} lacks. Give the answers as text.")
    return tokens


def _path_rows(
    engine: Engine, texts: Sequence[TextPair], tokens: Sequence[TokenPair], setup: Setup, path: Sequence[str]
) -> pd.DataFrame:
    model = EdgeModel(engine, setup)
    steps = [model.graph.edge(sender.partition(".")[0], receiver) for sender, receiver in pairwise(path)]
    model.verify(tokens[0])

    def measure(contrast: Contrast) -> torch.Tensor:
        floor = contrast.changes([(Component("mlp", 0),)])[1]
        return torch.stack([*ends(contrast).T, model.path_effect(contrast, steps), floor], 1)

    base, source, effect, noise = Search(model, (), tokens).on_test_pairs("path", measure).T
    rows = pd.DataFrame({"pair": number, "base": pair.base, "source": pair.source} for number, pair in enumerate(texts))
    about = {"component": " > ".join(path), "site": "path", "layer": None, "head": None, "exact": True}
    return rows.assign(whole=source - base, noise=noise, **about, effect=effect)


def as_metric(metric: str | Callable[[Any, pd.DataFrame], Any], pairs: Sequence[TextPair]) -> Metric:
    if not callable(metric):
        return METRICS[metric]
    columns = columns_of(pairs)
    return of_function(lambda logits, rows: metric(logits, columns.iloc[rows]))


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
    return TokenPair(base, source, targets * reads_answers, foils * reads_answers, number - 1)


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
