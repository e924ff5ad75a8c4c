"""Finding a circuit, for the carry or for any pairs of texts."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pandas as pd

from carrylens.api.inputs import PathLike, check_choice
from carrylens.api.results import Result
from carrylens.api.stored import finish
from carrylens.api.tasks import TaskInput
from carrylens.digest import code_digest
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, check_size
from carrylens.methods.circuits.graph_file import read_mib, split_edge, to_mib
from carrylens.methods.circuits.settings import Ablation, CircuitSearch, Level, Scoring
from carrylens.methods.editing.edits import Edits, Names, as_components, as_edits
from carrylens.methods.opening import Opening
from carrylens.methods.patching.pairs import in_words
from carrylens.outputs import CHARTS, TABLES, Destination, check_not_an_input, input_paths
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.report.circuits import (
    as_one_table,
    circuit_figure,
    circuit_sentence,
    circuit_summary,
    faithfulness,
    faithfulness_figure,
    parts_summary,
)
from carrylens.report.drawing import Figure
from carrylens.report.export import Files, export, figure_files
from carrylens.storage import write_atomically
from carrylens.study.experiment import SCRATCH
from carrylens.study.folder import claim
from carrylens.study.manifest import CIRCUIT, TaskRequest
from carrylens.tasks.reading import MetricName, PairsLike, read_task
from carrylens.tasks.task import OwnMetric

if TYPE_CHECKING:
    from carrylens.methods.circuits.tables import FoundCircuit

_SENTENCE = "circuit.txt"
_SEARCH_FLAGS = ("level", "method", "ablation", "size", "keep", "steps", "candidates")
_GRAPH = "graph.json"
_FILES = (_SENTENCE, _GRAPH, *(name + suffix for name in ("circuit", "faithfulness") for suffix in TABLES + CHARTS))


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The edges or nodes that are enough for a task, and how much of it they keep.

    `parts` lists the leading edges or nodes, and those of the circuit. `faithfulness` has a row for each circuit that
    was run, and `summary` the figures of the chosen one, with `cpr` and `cmd`.
    """

    parts: pd.DataFrame
    faithfulness: pd.DataFrame
    summary: dict[str, Any]
    _found: FoundCircuit = field(repr=False)
    _figures: tuple[Figure, Figure] = field(repr=False)
    _inputs: tuple[Path, ...] = ()
    _first_pair: Mapping[str, Any] | None = None

    @property
    def chart(self) -> Any:
        """Return the drawing, as an Altair chart."""
        return self._figures[0].themed

    @property
    def curve(self) -> Any:
        """Return the curve of faithfulness by size, as an Altair chart."""
        return self._figures[1].themed

    def save(self, path: PathLike) -> None:
        """Write the drawing (.svg, .png, .pdf), its table (.csv, .tex), or the graph file of MIB (.json)."""
        check_not_an_input(Path(path), self._inputs)
        if Path(path).suffix.lower() == ".json":
            write_atomically(Path(path), self._graph_file())
        else:
            export(self._figures[0], Path(path))

    def _graph_file(self) -> bytes:
        if (graph := self._found.graph) is None:
            raise CarrylensError("A graph file holds edges, and this circuit has nodes. Save it as .csv.")
        return to_mib(graph, self._found.scores, self._found.circuit)

    def _files(self) -> Files:
        files = figure_files(self._figures[0]) | figure_files(self._figures[1])
        if self._found.graph:
            files[_GRAPH] = self._graph_file()
        return files | {_SENTENCE: f"{self}\n"}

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
    metric: str | OwnMetric | None = None,
    ablation: Ablation = "base",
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
    edits: Edits = (),
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    hold_out: str | None = None,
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
    pairs are split as in a study. `size` fixes the circuit's size, and `steps` refine it. `edges`, as names or a
    graph file, or `nodes` are a circuit of your own to test. With `out`, the results are saved and the work resumes.
    What is left out of a circuit carries what it did in the base, or with that `ablation`, its mean. `edits` hold in
    every pass.
    """
    if edges and nodes:
        raise CarrylensError("A circuit is made of edges or of nodes. Leave out one of them.")
    listed = [] if not edges else [os.fspath(edges)] if isinstance(edges, str | os.PathLike) else list(edges)
    file = read_mib(Path(listed[0])) if len(listed) == 1 and ">" not in str(listed[0]) else None
    named: tuple[tuple[str, str] | str, ...] = ()
    if nodes:
        level = "nodes"
        named = tuple(map(str, as_components(nodes)))
    elif listed:
        level = "edges"
        named = file.edges if file else tuple(map(split_edge, listed))
    wanted = CircuitSearch(
        level=level,
        method=method,
        ablation=ablation,
        size=size,
        keep=keep,
        steps=steps,
        candidates=candidates,
        named=named,
        file=file,
    )
    held = as_edits(edits)
    task = None
    if pairs is not None:
        task = read_task(
            pairs, columns=columns, spans=spans, hold_out=hold_out, metric=metric, bos=bos, encoding=encoding
        )
    elif callable(metric) or columns or spans or hold_out:
        raise CarrylensError("Columns, spans and a metric of your own are for pairs of your own. Give those too.")
    else:
        check_choice(metric or "logit-difference", get_args(MetricName))
    metric = task.metric if task else metric or "logit-difference"
    if task is None:
        from carrylens.addition.arithmetic.sampling import check_depth

        check_depth(depth, width)
        name = "the carry"
        flags: dict[str, Any] = {"depth": depth, "count": count, "width": width, "seed": seed, "metric": metric}
    else:
        described = TaskInput(pairs, columns, spans, None, None, bos, encoding)
        name = described.name
        flags = {"pairs": name} | described.flags(task)
    flags |= {"edges": list(map(str, listed)), "nodes": list(named) if nodes else []}
    if held:
        flags["edits"] = len(held)
    check_size("count", count, least=2)
    from carrylens.engine.loading import open_engine
    from carrylens.methods.circuits.tables import find_circuit
    from carrylens.methods.editing.standing import standing_edits
    from carrylens.methods.patching.contrast import Setup
    from carrylens.methods.patching.tokens import TokenizedTask
    from carrylens.study.checkpoints import Checkpoints
    from carrylens.study.provenance import new_manifest, provenance

    labels: list[str] = []
    first_pair = None
    make_up: list[str] = []
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(claim(Path(out), CIRCUIT))
        engine: Any
        if task is None:
            from carrylens.addition.arithmetic.sampling import carry_pairs
            from carrylens.addition.opening import SumOpening
            from carrylens.addition.sums.tracing import tokenized

            opening = SumOpening(model, tokenizer, prompting, loading)
            sums = [carry_pairs(depth, count, split, seed, width, group=opening.group) for split in ("find", "test")]
            opened, engine = stack.enter_context(opening.open([sums[0][0].base]))
            given = tokenized(engine, sums[0], str(metric))
            finding = given.tokens
            testing = tokenized(engine, sums[1], str(metric)).tokens
            labels = opened.sums.last_tokens(sums[0][0].base)
            usual = asdict(Prompting().settled())
            flags |= {key: value for key, value in asdict(opened.prompting).items() if value != usual[key]}
        else:
            source, _ = Opening(model, tokenizer, prompting, loading).found
            given = TokenizedTask.of(task, source)
            first_pair = given.first_pair
            engine = stack.enter_context(open_engine(source))
            finding, testing, make_up = given.halves(engine)
        setup = Setup((given.metric,), standing=standing_edits(engine, given, held))
        progress = stack.enter_context(meter("Finding the circuit", quiet))
        if first_pair:
            progress.say("\n".join([*in_words(first_pair), *make_up]))
        checkpoints = Checkpoints(None, None)
        if folder:
            measured_by: object = metric
            if callable(metric):
                scored = [given.asked(engine, pair) for pair in (*finding, *testing)]
                measured_by = code_digest(metric), scored
            tokens = [[replace(pair, number=0) for pair in half] for half in (finding, testing)]
            search = hashlib.sha256(
                repr((engine.identity, engine.hooks, tokens, wanted, measured_by, code_digest(held))).encode()
            ).hexdigest()
            if not folder.is_new and folder.manifest.tables and folder.manifest.tasked.digest != search:
                raise CarrylensError(f"{folder.path} holds another run's circuit. Choose another --out.")
            if folder.is_new or folder.manifest.tasked.digest != search:
                flags |= {name: getattr(wanted, name) for name in _SEARCH_FLAGS}
                asked = TaskRequest(
                    name=name,
                    digest=search,
                    seed=seed,
                    counts=[len(finding), len(testing)],
                    parts=[],
                    flags=flags,
                    make_up=[*given.task.left_out, *make_up],
                )
                folder.store(new_manifest(provenance(engine), {"kind": CIRCUIT, "task": asked}))
            destination = Destination(folder.path, search)
            destination.check(_FILES)
            checkpoints = Checkpoints(folder.units_of(SCRATCH), search)
        found = engine.budget.within(
            lambda: find_circuit(engine, finding, testing, setup, wanted, progress.advance, checkpoints.remember)
        )
        result = _result(found, level, engine.layers, labels, finding != testing, metric == "probability")
        result.summary["split"] = make_up
        if folder:
            destination.write(result._files())
            about = {"prompt": json.dumps(labels), "fresh": finding != testing, "measure": given.task.metric_name}
            finish(folder, (), {"circuit": as_one_table(found.parts, found.runs).assign(**about)})
    return replace(result, _inputs=input_paths(model, pairs, *listed[:1]), _first_pair=first_pair)


def _result(
    found: FoundCircuit, level: str, layers: int, tokens: Sequence[str], fresh: bool, of_probability: bool
) -> Circuit:
    table = parts_summary(found.parts, found.runs, of_probability)
    drawing = circuit_figure(table, layers, tokens)
    summary = {"level": level, "fresh": fresh} | circuit_summary(found.runs)
    return Circuit(
        drawing.table, faithfulness(found.runs), summary, found, (drawing, faithfulness_figure(found.runs, level))
    )
