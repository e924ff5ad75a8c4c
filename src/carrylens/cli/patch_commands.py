"""The commands that patch."""

import re
from pathlib import Path

import carrylens
from carrylens.cli import show
from carrylens.cli.flags import (
    Bos,
    Encoding,
    HoldOut,
    Json,
    Loads,
    Metric,
    PairColumns,
    Prompts,
    Quiet,
    Source,
    Spans,
    Switch,
    passed_on,
)
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.methods.circuits.settings import Ablation, Level, Scoring
from carrylens.methods.patching.pairs import Direction, Method
from carrylens.outputs import check_ending, check_not_an_input, input_paths
from carrylens.sites import SiteName


def patch(
    model: str = DEFAULT_MODEL,
    *,
    pairs: Source,
    site: SiteName = "head",
    at: tuple[str, ...] = ("all",),
    method: Method = "screen",
    metric: Metric | None = None,
    direction: Direction = "denoise",
    components: tuple[str, ...] = (),
    together: Switch = False,
    by_position: Switch = False,
    freeze: tuple[str, ...] = (),
    path: tuple[str, ...] = (),
    candidates: int = 24,
    columns: PairColumns = (),
    spans: Spans = (),
    bos: Bos = False,
    encoding: Encoding = None,
    save: Path | None = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Patch each head or layer on pairs of any texts, and show which ones move the answer.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file with the columns base, source, target and foil, or clean, corrupted, answers and wrong_answers.
    site
        The activation to patch.
    at
        all, last, changed, one of the spans, or positions such as 3 or -2, counted from 0.
    method
        screen patches the largest of the gradient estimates; exact patches all.
    direction
        denoise gives the base's pass the source's activation, and noise gives the source's pass the base's.
    components
        Patch only these, exactly, such as L9H9 L8MLP L8H6.v, or the file of one subspace.
    together
        Patch those components all at once.
    by_position
        Patch each whole layer, or each of those components, at one position after another.
    freeze
        Components that keep the base's activations.
    path
        Patch one path exactly: a sender, then the receivers through which its change goes, such as L8H6 L9H9.q.
    candidates
        How many components a screen patches exactly.
    save
        Also write the chart (.svg, .png, .pdf) or its table (.csv, .tex).
    """
    settings = passed_on(locals(), "save", "at")
    if save:
        check_ending(save)
        check_not_an_input(save, input_paths(pairs))
    words = [word for given in at for word in ([given] if given in spans else re.split(r",|\s+(?=-?[0-9])", given))]
    places = [int(word) if re.fullmatch(r"\s*-?[0-9]+", word) else word for word in words if word]
    settings["at"] = places[0] if len(places) == 1 and isinstance(places[0], str) else places
    result = carrylens.patch(**settings)
    show.first_pair(result, json, quiet)
    settings["metric"] = metric or result.frame["metric"].iloc[0]
    settings["method"] = "exact" if components or by_position or path else method
    show.patch(
        result, {name: settings[name] for name in ("site", "at", "method", "metric", "candidates", "direction")}, json
    )
    if save:
        result.save(save)


def circuit(
    model: str = DEFAULT_MODEL,
    *,
    pairs: Source | None = None,
    level: Level = "edges",
    method: Scoring = "integrated",
    metric: Metric | None = None,
    ablation: Ablation = "base",
    size: int | None = None,
    keep: float = 0.8,
    steps: int = 80,
    candidates: int = 20,
    edges: tuple[str, ...] = (),
    nodes: tuple[str, ...] = (),
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    seed: int = 0,
    columns: PairColumns = (),
    spans: Spans = (),
    hold_out: HoldOut = None,
    bos: Bos = False,
    encoding: Encoding = None,
    out: Path | None = None,
    save: Path | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Score every edge, patch the leaders exactly, and find the smallest circuit that does the model's work.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file of text pairs, as for patch. Without it, the carry's circuit is found.
    level
        Build the circuit from edges, or from whole heads and MLPs.
    method
        integrated averages five gradients between the two texts; gradient takes one, at the base.
    ablation
        What is left out of a circuit carries what it carried in the base, or its mean.
    size
        The circuit's size; by default the smallest that keeps enough.
    keep
        The share of the change from the base to the source that is enough.
    steps
        Steps of a learnt mask that refines the circuit. 0 takes the ranking as it is.
    candidates
        So many of the largest effects are exact.
    edges
        Test this circuit: edges such as "L9H9>logits", or a graph file of MIB.
    nodes
        Test the circuit of these heads and MLPs.
    depth
        For the carry, the depth of the sampled pairs.
    count
        For the carry, pairs to find the circuit on, and as many to test it on.
    width
        For the carry, their columns; by default twice the depth.
    seed
        Seeds that sample.
    out
        A folder for the drawing, the tables and the graph file. Run the command again to resume.
    save
        Also write the drawing (.svg, .png, .pdf), its table (.csv, .tex) or the graph file (.json).
    """
    if save and save.suffix.lower() != ".json":
        check_ending(save)
    if save:
        check_not_an_input(save, input_paths(model, pairs, *edges))
    found = carrylens.circuit(**passed_on(locals(), "save"))
    show.first_pair(found, json, quiet)
    show.circuit(found, json)
    if save:
        found.save(save)
