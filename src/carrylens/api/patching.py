"""Patching on pairs of any texts, and the forms in which the calls take a place or a sweep."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast, get_args

import pandas as pd

from carrylens.api.results import Result
from carrylens.engine.dictionaries import Dictionaries, Dictionary, as_dictionaries
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning, check_choice
from carrylens.methods.editing.edits import Edits, Names, Parts, Place, as_components, as_edits, as_parts
from carrylens.methods.opening import Opening
from carrylens.methods.patching.pairs import Direction, Method, Patching, Where, pair_in_words, warn_of_idle_freezes
from carrylens.methods.variables.subspace import Subspace, by_part, labelled
from carrylens.progress import meter, part_of
from carrylens.report.patches import patch_figure
from carrylens.sites import MANY, SITES, Component, SiteName
from carrylens.storage import input_paths
from carrylens.tasks.reading import PairsLike, read_task
from carrylens.tasks.task import OwnMetric


def patch(
    model: Any,
    pairs: PairsLike,
    *,
    site: SiteName | Dictionary = "head",
    layers: Sequence[int] = (),
    at: str | int | Sequence[int | str] = "all",
    method: Method = "screen",
    metric: str | OwnMetric | None = None,
    direction: Direction = "denoise",
    components: Parts = (),
    together: bool = False,
    by_position: bool = False,
    freeze: Names = (),
    path: Names = (),
    candidates: int = 24,
    edits: Edits = (),
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    bos: bool = False,
    encoding: str | None = None,
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Result:
    """Give each base's pass the source's activation at one component after another, and measure what that changes.

    Without `components`, they are all those of the `site`, in these `layers` or in every one. A `dictionary` has the
    site `feature`, and may itself be given as the site. Named ones are always patched exactly: each alone, or all
    `together`. `by_position` patches each whole layer, or each named component, at one position after another.
    A `path`, such as `L8H6 L9H9.q logits`, is a sender and the receivers through which alone its change is passed on.
    In the `direction` of noise, the source's pass is given the base's activation. `edits` hold in every pass.
    The summary lists the exact values first, largest in size first.
    """
    site, dictionaries = site_and_dictionaries(site, dictionary)
    check_sweep(site, method, candidates)
    check_choice(direction, get_args(Direction))
    where = as_place(at)
    held = as_edits(edits)
    wholes, subspaces = as_parts(components, site) if components else ((), [])
    named = (*wholes, *(subspace.part for subspace in subspaces))
    frozen = as_components(freeze) if freeze else ()
    if together and not named:
        raise CarrylensError("There is nothing to patch together. Name the components, such as L9H9 L9H6.")
    if by_position and where != "all":
        raise CarrylensError("A map by position patches every position in turn. Leave out --at.")
    steps = tuple(re.findall(r"[\w.]+", path if isinstance(path, str) else " ".join(path)))
    if len(steps) == 1 or (steps and (named or frozen or by_position or where != "all")):
        raise CarrylensError(
            "A path is a sender and at least one receiver, such as L8H6 L9H9.q, and is patched at all positions. Give "
            "it without --components, --freeze, --at and --by-position."
        )
    if by_position and site in MANY and not named:
        raise CarrylensError(
            f"All the {site}s of a layer are a whole site, such as --site mlp. Use that, or name some."
        )
    task = read_task(pairs, columns=columns, spans=spans, metric=metric, bos=bos, encoding=encoding)
    name = task.metric_name
    warn_of_idle_freezes(site, named, frozen)
    asked = Patching(
        site=site,
        layers=tuple(layers),
        where=where,
        frozen=frozen,
        method=method,
        candidates=candidates,
        by_position=by_position,
        by_place=by_position and bool(task.spans),
        direction=direction,
    )
    from carrylens.engine.loading import open_engine
    from carrylens.methods.circuits.tables import path_table
    from carrylens.methods.editing.activations import require_fitting
    from carrylens.methods.editing.measuring import standing_edits
    from carrylens.methods.patching.table import patch_table
    from carrylens.methods.patching.tokens import TokenizedTask

    source, _ = Opening(model, tokenizer, None, loading, dictionaries=dictionaries).found
    tokens = TokenizedTask.of(task, source)
    with open_engine(source) as engine, meter("Patching", quiet) as progress:
        progress.say("\n".join(pair_in_words(tokens.first_pair)))
        for subspace in subspaces:
            require_fitting(engine, subspace)
        standing = standing_edits(engine, tokens, held)
        if steps:
            rows = engine.budget.within(lambda: path_table(engine, tokens, steps, direction, standing))
        else:
            sweeps = _sweeps(asked, wholes, subspaces, together)
            advance = part_of(progress.advance, 1 / len(sweeps))
            measured = partial(patch_table, engine, tokens, advance=advance, standing=standing)
            tables = [(engine.budget.within(partial(measured, each)), label) for label, each in sweeps.items()]
            rows = pd.concat(
                [own.assign(component=label or own["component"]) for own, label in tables], ignore_index=True
            )
    if by_position and not named:
        rows = rows.assign(component="L" + rows["layer"].astype(str), head=None)
    whole = rows.groupby("pair")["whole"].first()
    is_backwards = (whole > 0 if direction == "noise" else whole < 0).all()
    if name == "logit-difference" and len(whole) > 1 and is_backwards:
        warnings.warn(
            "In every pair the target does worse after the source than after the base. The target should be the "
            "source's answer, so check the order of the columns.",
            CarrylensWarning,
            stacklevel=2,
        )
    if site in MANY:
        rows = rows.rename(columns={"head": site})
    figure = patch_figure(rows, name, direction, is_map=not (named or steps or site in MANY))
    return Result(rows.assign(metric=name), lambda: figure, input_paths(pairs), tokens.first_pair)


def _sweeps(
    asked: Patching, wholes: Sequence[Component], subspaces: Sequence[Subspace], together: bool
) -> dict[str, Patching]:
    """Return the sweeps to make, each under the label of its rows, or under none if its components name them."""
    if together:
        bases = {part: own.basis for part, own in by_part(subspaces, wholes).items()}
        label = " ".join([*map(str, wholes), *labelled(subspaces)])
        return {label: replace(asked, groups=((*wholes, *bases),), bases=bases)}
    sweeps = {"": replace(asked, groups=tuple((part,) for part in wholes))} if wholes or not subspaces else {}
    for label, own in labelled(subspaces).items():
        sweeps[label] = replace(asked, groups=((own.part,),), bases={own.part: own.basis})
    return sweeps


def as_place(at: Any) -> Where:
    listed = [at] if isinstance(at, str) else list(at) if isinstance(at, list | tuple) else []
    names = tuple(each for each in listed if isinstance(each, str))
    if len(listed) == 1 and names in (("all",), ("last",), ("changed",)):
        return cast(Where, listed[0])
    if "all" in names or "changed" in names:
        raise CarrylensError("all and changed cannot be joined with other places. Give one of them alone.")
    numbers = [each for each in listed if not isinstance(each, str)] if names else at
    if names and not numbers:
        return names
    if not (place := Place.of(numbers)).is_fixed:
        raise CarrylensError("A patch has the same place in every pair. Give names, or numbers such as range(4, 9).")
    return (*names, *(part for part in place.parts if isinstance(part, int)))


def site_and_dictionaries(site: SiteName | Dictionary, given: Dictionaries) -> tuple[SiteName, tuple[Dictionary, ...]]:
    """Return a call's site and its dictionaries. One that is given as the site stands for its features."""
    return ("feature", (site,)) if isinstance(site, Dictionary) else (site, as_dictionaries(given))


def check_sweep(site: str, method: str, candidates: int) -> None:
    check_choice(site, SITES)
    check_choice(method, get_args(Method))
    if candidates < 1:
        raise CarrylensError(f"A screen with {candidates} candidates would patch nothing. Ask for at least 1.")
