"""Finding a circuit, for the carry or for any pairs of texts."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from carrylens.api.inputs import PathLike
from carrylens.api.patching import OwnMetric, checked_metric
from carrylens.api.results import Result
from carrylens.arithmetic.prompting import Prompting
from carrylens.arithmetic.sampling import carry_pairs, check_depth
from carrylens.circuits.graph import read_mib, split_edge
from carrylens.circuits.settings import Level, Scoring, Wanted
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, CarrylensWarning
from carrylens.files.text_pairs import PairsLike, as_text_pairs
from carrylens.limits import check_size
from carrylens.model.edits import Names, as_components
from carrylens.progress import meter
from carrylens.report.circuits import (
    circuit_figure,
    circuit_sentence,
    circuit_summary,
    faithfulness,
    faithfulness_figure,
    parts_summary,
)
from carrylens.report.drawing import Figure, dots
from carrylens.report.export import export, export_each_way
from carrylens.runs.own_code import code_digest
from carrylens.storage import write_atomically

if TYPE_CHECKING:
    from carrylens.circuits.tables import Found
    from carrylens.engine.core import Engine
    from carrylens.patching.contrast import Setup
    from carrylens.patching.pairs import TokenPair

# With fewer pairs, halving them would leave too few on either side.
_ENOUGH_PAIRS = 8
_MARK = "circuit.txt"


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """`parts` lists the leading edges or nodes, and those of the circuit. `faithfulness` has a row for each circuit
    that was run, and `summary` the figures of the chosen one, with `cpr` and `cmd`.
    """

    parts: pd.DataFrame
    faithfulness: pd.DataFrame
    summary: dict[str, Any]
    _found: Found = field(repr=False)
    _figures: tuple[Figure, Figure] = field(repr=False)

    @property
    def chart(self) -> Any:
        """The drawing, as an Altair chart."""
        return self._figures[0].themed

    @property
    def curve(self) -> Any:
        """Faithfulness by size, as an Altair chart."""
        return self._figures[1].themed

    def save(self, path: PathLike) -> None:
        """Write the drawing (.svg, .png, .pdf), its table (.csv, .tex), or the graph file of MIB (.json)."""
        if Path(path).suffix.lower() != ".json":
            export(self._figures[0], Path(path))
        elif (graph := self._found.graph) is None:
            raise CarrylensError("A graph file holds edges, and this circuit has nodes. Save it as .csv.")
        else:
            write_atomically(Path(path), json.dumps(graph.to_mib(self._found.scores, self._found.circuit)))

    def __repr__(self) -> str:
        return circuit_sentence(self.summary, self.summary["level"])

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self))}</p>{Result(self.parts, self._figures[0])._repr_html_()}"


def circuit(
    model: Any,
    pairs: PairsLike | None = None,
    *,
    level: Level = "edges",
    method: Scoring = "integrated",
    metric: str | OwnMetric = "logit-difference",
    size: int | None = None,
    keep: float = 0.8,
    steps: int = 80,
    candidates: int = 20,
    edges: PathLike | Iterable[str] = (),
    nodes: Names = (),
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    seed: int = 0,
    bos: bool = False,
    encoding: str | None = None,
    out: PathLike | None = None,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Circuit:
    """Score every edge, patch the leaders exactly, and find the smallest circuit that keeps a share of the change.

    Without `pairs` it is the carry's circuit, from `count` pairs of one `depth`, tested on as many fresh ones. Given
    pairs are split in two by turns. `size` fixes the circuit's size, and `steps` refine it. `edges`, as names or a
    graph file, or `nodes` are a circuit of your own to test. With `out`, the results are saved and the work resumes.
    """
    if edges and nodes:
        raise CarrylensError("A circuit is made of edges or of nodes. Leave out one of them.")
    named = tuple(map(str, as_components(nodes))) if nodes else _as_edges(edges)
    level = "nodes" if nodes else "edges" if edges else level
    wanted = Wanted(level=level, method=method, size=size, keep=keep, steps=steps, candidates=candidates, named=named)
    texts = None if pairs is None else as_text_pairs(pairs, encoding)
    checked_metric(metric, texts or ())
    check_size("count", count, least=2)
    check_depth(depth, width)
    if texts is None and callable(metric):
        raise CarrylensError("A metric of your own reads the columns of your pairs. Give those too.")
    folder = None if out is None else _results_folder(Path(out))
    from carrylens.circuits.tables import find_circuit
    from carrylens.engine.loading import open_engine
    from carrylens.model.patching import as_metric, token_pairs
    from carrylens.patching.contrast import Setup
    from carrylens.repair.checkpoints import Checkpoints
    from carrylens.sums.opening import find_model, group_for, open_sums
    from carrylens.sums.tracing import Tracer, last_tokens

    source, labels = find_model(model, tokenizer, prompting, loading)[0], list[str]()
    if texts is None:
        group = group_for(model, tokenizer, prompting, loading)
        sums = [carry_pairs(depth, count, split, seed, width, group=group) for split in ("find", "test")]
        opened: Any = open_sums(model, tokenizer, prompting, loading, [sums[0][0].base])
    else:
        tokens, opened = token_pairs(source, texts, "all", metric, bos), open_engine(source)
        finding, testing = (tokens[::2], tokens[1::2]) if len(tokens) >= _ENOUGH_PAIRS else (tokens, tokens)
        if finding is testing:
            message = f"With fewer than {_ENOUGH_PAIRS} pairs, the circuit is tested on those that it was found on."
            warnings.warn(message, CarrylensWarning, stacklevel=2)
    with opened as engine, meter("Finding the circuit", quiet) as progress:
        if texts is None:
            finding, testing = (Tracer(engine, part).tokens for part in sums)
            labels = last_tokens(engine, sums[0][0].base)
        setup = Setup((as_metric(metric, texts or ()),))
        own: Any = metric
        if folder and callable(metric):
            own = code_digest(metric), [pair.columns for pair in texts or ()], _first_values(engine, finding, setup)
        identity = (engine.identity, finding, testing, wanted, own) if folder else None
        remember = Checkpoints(folder and folder / "work", identity).remember
        found = engine.budget.within(
            lambda: find_circuit(engine, finding, testing, setup, wanted, progress.advance, remember)
        )
    result = _result(found, level, engine.layers, labels, finding is not testing, metric == "probability")
    if folder is not None:
        for figure in result._figures:
            export_each_way(figure, folder)
        if found.graph:
            result.save(folder / "graph.json")
        else:
            (folder / "graph.json").unlink(missing_ok=True)
        write_atomically(folder / _MARK, f"{result}\n")
    return result


def _first_values(engine: Engine, pairs: Sequence[TokenPair], setup: Setup) -> list[str]:
    """A metric may read what its code does not show, such as a file, so it is also known by what it gives."""
    from carrylens.circuits.search import ends
    from carrylens.patching.contrast import contrasts

    return [f"{value:.3g}" for batch in contrasts(engine, pairs[:2], setup, []) for value in ends(batch).flatten()]


def _as_edges(edges: PathLike | Iterable[str]) -> tuple[tuple[str, str], ...]:
    listed = [os.fspath(edges)] if isinstance(edges, str | os.PathLike) else list(edges)
    if len(listed) == 1 and ">" not in str(listed[0]):
        return tuple(read_mib(Path(listed[0])))
    return tuple(map(split_edge, listed))


def _results_folder(out: Path) -> Path:
    if not (out / _MARK).exists():
        if out.is_file() or (out.exists() and any(out.iterdir())):
            raise CarrylensError(f"{out} holds files that are not a circuit's. Choose a new or empty --out folder.")
        write_atomically(out / _MARK, "This search is not finished. Run its command again, and it will go on.\n")
    return out


def _result(found: Found, level: str, layers: int, tokens: Sequence[str], fresh: bool, of_probability: bool) -> Circuit:
    table = parts_summary(found.parts, found.runs, of_probability)
    if found.graph:
        drawing = circuit_figure(table, layers, tokens)
    else:
        leaders = table[table["exact"]].rename(columns={"effect": "value"}).assign(series="")
        chart = dots(leaders, "node", "series", "effect", shares=False, rule=0, unit=".3~g")
        drawing = Figure(
            "circuit", "The leading nodes", "Each is patched exactly.", table.drop(columns="tokens"), chart
        )
    summary = {"level": level, "fresh": fresh} | circuit_summary(found.runs)
    return Circuit(
        drawing.table, faithfulness(found.runs), summary, found, (drawing, faithfulness_figure(found.runs, level))
    )
