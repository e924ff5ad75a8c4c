"""The one way from a task to its table of effects."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import pandas as pd
import torch

from carrylens.batching import even_chunks
from carrylens.engine.core import Engine
from carrylens.errors import CarrylensError
from carrylens.methods.patching.contrast import Setup, StandingEdits
from carrylens.methods.patching.metrics import METRICS
from carrylens.methods.patching.pairs import Direction, Group, Patching, TokenPair, Where, counted
from carrylens.methods.patching.recording import contrasts
from carrylens.methods.patching.sweep import Effects, exact_effects, sweep
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.progress import Advance, ignore, part_of
from carrylens.sites import Component, has_heads


def patch_table(
    engine: Engine,
    task: TokenizedTask,
    asked: Patching,
    advance: Advance = ignore,
    standing: StandingEdits | None = None,
) -> pd.DataFrame:
    """Return a row for each pair and patch, with its `effect` beside the `whole` change that the other text makes.

    Pairs that lack the place are counted as `left_out`.
    """
    pairs = directed(task.checked(engine), asked.direction)
    bases = {part: torch.tensor(basis)[None] for part, basis in asked.bases.items()}
    setup = Setup((task.metric, *(METRICS[name] for name in asked.also)), asked.where, asked.frozen, standing, bases)
    if asked.by_position or asked.by_place:
        wheres = in_order(pairs) if asked.by_place else _positions(pairs)
        return _in_turn(engine, task, pairs, setup, asked.groups or _layers(engine, asked), wheres, advance)
    known = {name for pair in pairs for name in pair.every_place}
    named = asked.where if isinstance(asked.where, tuple) else ()
    if unknown := [each for each in named if isinstance(each, str) and each not in known]:
        raise _nowhere(pairs[0], tuple(unknown))
    if not (reaching := [pair for pair in pairs if pair.at(asked.where)]):
        raise _nowhere(pairs[0], asked.where)
    if asked.groups:
        effects = exact_effects(engine, reaching, setup, asked.groups, advance)
    else:
        every = [part for part in engine.anatomy.components(asked.site) if part.layer in (asked.layers or [part.layer])]
        if not every:
            raise CarrylensError(f"The model has no {asked.site} in layer {asked.layers[0]}. Count its layers from 0.")
        effects = sweep(engine, reaching, setup, every, asked.method, asked.candidates, asked.favour_positive, advance)
        if asked.site == "feature":
            errors = [(Component("error", layer),) for layer in sorted({part.layer for part in every})]
            effects = effects.with_those_of(exact_effects(engine, reaching, setup, errors))
    return _rows(task, reaching, effects, asked.also).assign(left_out=len(pairs) - len(reaching))


def directed(pairs: Sequence[TokenPair], direction: Direction) -> list[TokenPair]:
    return [pair.turned if direction == "noise" else pair for pair in pairs]


def described(task: TokenizedTask, pairs: Sequence[TokenPair]) -> pd.DataFrame:
    texts = {pair.number: task.task.pairs[pair.number] for pair in pairs}
    rows = pd.DataFrame({"pair": number, "base": pair.base, "source": pair.source} for number, pair in texts.items())
    return rows.assign(group=[pair.group for pair in texts.values()]) if task.task.groups else rows


def in_order(pairs: Sequence[TokenPair]) -> list[str]:
    """Return the names of the places, by how far into the texts they mostly are."""
    places = pd.DataFrame({name: own.start / len(pair.base) for name, own in pair.places.items()} for pair in pairs)
    return list(places.mean().sort_values(kind="stable").index)


def _nowhere(pair: TokenPair, where: Where) -> CarrylensError:
    for position in (each for each in where if isinstance(each, int)):
        counted(position, len(pair.base))
    wanted = where if isinstance(where, str) else " or ".join(map(str, where))
    return CarrylensError(
        f"No pair has the place {wanted} in both of its texts. Give all, last, changed, a position, or a column that "
        f"--spans names. The first pair's places are {', '.join(pair.places)}."
    )


def _layers(engine: Engine, asked: Patching) -> list[Group]:
    by_layer = groupby(engine.anatomy.components(asked.site), lambda component: component.layer)
    return [tuple(own) for layer, own in by_layer if layer in (asked.layers or [layer])]


def _positions(pairs: Sequence[TokenPair]) -> range:
    """Texts of several lengths are counted from their ends."""
    lengths = {len(pair.base) for pair in pairs}
    return range(max(lengths)) if len(lengths) == 1 else range(-max(lengths), 0)


def _in_turn(
    engine: Engine,
    task: TokenizedTask,
    pairs: Sequence[TokenPair],
    setup: Setup,
    groups: Sequence[Group],
    wheres: Sequence[int | str],
    advance: Advance,
) -> pd.DataFrame:
    """A few pairs at a time are recorded once for all places. A place's `position` is its rank among them."""
    pieces = {pair.number: task.encoder.pieces(pair.base) for pair in pairs}
    parts = []
    alike = sorted(pairs, key=lambda pair: (len(pair.base), pair.start))
    for chunk in even_chunks(alike, engine.rows_that_fit(len(alike[-1].base))):
        recorded = list(contrasts(engine, chunk, setup, groups))
        for rank, where in enumerate(wheres):
            here = (each for contrast in recorded for each in contrast.at((where,)))
            effects = exact_effects(
                engine, chunk, setup, groups, part_of(advance, len(chunk) / len(pairs) / len(wheres)), here
            )
            tokens = {pair.number: [pieces[pair.number][at] for at in pair.at((where,))] for pair in chunk}
            about = {"position": rank, "place": where} if isinstance(where, str) else {"position": where}
            rows = _rows(task, chunk, effects).assign(**about)
            rows["token"] = rows["pair"].map({number: "".join(own) for number, own in tokens.items() if own})
            parts.append(rows.dropna(subset="token"))
    rows = pd.concat(parts).sort_values(["position", "pair"], kind="stable", ignore_index=True)
    return rows.assign(left_out=len(pairs) - rows.groupby("position")["pair"].transform("nunique"))


def _rows(task: TokenizedTask, pairs: Sequence[TokenPair], effects: Effects, also: Sequence[str] = ()) -> pd.DataFrame:
    change = effects.change.flatten(1).double().numpy()
    whole = effects.whole.double().numpy()
    groups = pd.DataFrame(map(_about, effects.groups)).astype({"layer": "Int64", "head": "Int64"})
    texts = described(task, pairs).assign(whole=whole[0], noise=effects.noise.double().numpy())
    rows = texts.merge(groups.assign(exact=effects.exact.numpy()), "cross").assign(effect=change[0])
    for number, name in enumerate(also, 1):
        column = name.replace("-", "_")
        rows[column] = change[number]
        rows[f"whole_{column}"] = whole[number].repeat(len(groups))
    return rows.assign(on_task=effects.on_task.numpy().repeat(len(groups)))


def _about(group: Group) -> dict[str, Any]:
    """A joint patch has no `layer` or `head` unless its components share it."""
    values: dict[str, set[Any]] = {
        "site": {each.site for each in group},
        "layer": {each.layer for each in group},
        "head": {each.head if has_heads(each.site) else None for each in group},
    }
    shared = {name: own.pop() if len(own) == 1 else None for name, own in values.items()}
    return {"component": " ".join(map(str, group))} | shared
