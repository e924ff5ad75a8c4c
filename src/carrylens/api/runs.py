"""The calls that write a run folder: a study, the search for a variable, and that for a circuit."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from inspect import unwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, cast, get_args

from carrylens.api.jobs import Job, command_of, name_of
from carrylens.api.patching import as_place
from carrylens.api.results import Study, Variable
from carrylens.engine.dictionaries import Dictionaries, as_dictionaries
from carrylens.engine.settings import Loading
from carrylens.errors import MOST, CarrylensError, check_choice, check_size
from carrylens.identity import code_digest
from carrylens.methods.circuits.graph import read_mib, split_edge
from carrylens.methods.circuits.settings import Ablation, CircuitSearch, Level, Scoring
from carrylens.methods.editing.edits import Edits, Names, as_components, as_edits
from carrylens.methods.opening import Opening
from carrylens.prompting import Prompting
from carrylens.report.circuits import Circuit
from carrylens.storage import PathLike, input_paths
from carrylens.study.experiment import Experiments, as_experiments
from carrylens.study.manifest import CIRCUIT
from carrylens.study.source import Preset, Scope, Source
from carrylens.study.task_source import TaskSource
from carrylens.study.variable_source import HypothesisSource, PairsSource, Within, variable_sizes
from carrylens.tasks.hypothesis import Hypothesis, as_hypothesis
from carrylens.tasks.reading import MetricName, PairsLike, read_task
from carrylens.tasks.task import OwnMetric, Task

if TYPE_CHECKING:
    from carrylens.study.running import Forecast

Arguments = ParamSpec("Arguments")
_READING = ("columns", "spans", "by", "hold_out", "metric", "bos", "encoding")


def _at_once(plan: Callable[Arguments, Job]) -> Callable[Arguments, Study]:
    """Turn a function that plans a study into one that runs it. The plan stays at hand, for a forecast."""

    @wraps(plan)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Study:
        return plan(*args, **kwargs).run()

    return run


@_at_once
def run_study(
    model: Any = None,
    *,
    out: PathLike,
    task: PairsLike | None = None,
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    by: str | None = None,
    hold_out: str | None = None,
    metric: str | OwnMetric | None = None,
    bos: bool = False,
    encoding: str | None = None,
    ablation: Ablation = "base",
    preset: Preset = "quick",
    scope: Scope | None = None,
    plans: Sequence[Any] = (),
    calibration: Any = None,
    experiments: Experiments = (),
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Job:
    """Run a study into the folder `out`, or go on with the one that is there, and write its report.

    With a `task`, it studies those pairs, which are read as by `read_task`. Without one, it studies the carry.
    `plans` are used instead of calibrating those repairs; a `Calibration` sets the fits that the study makes itself.
    `experiments` are your own, or their files. A folder keeps the parts and experiments that it has, and gains these.
    Without a model, it is the first plan's, or else the default.
    With a `dictionary`, its features are searched too. `ray` is the address of a Ray cluster to spread the work over,
    or `local` to start one.
    """
    arguments = dict(locals())
    own = as_experiments(experiments)
    study: Source
    if task is None:
        from carrylens.addition.source import Sums
        from carrylens.api.sum_inputs import as_plan

        _require_no_pairs(arguments | {"ablation": ablation != "base"}, "ablation")
        study = Sums.for_a_study(preset, scope or Scope(), calibration, list(map(as_plan, plans)))
    elif plans or calibration or prompting not in (None, Prompting()):
        raise CarrylensError(
            "Plans and prompts are for the carry's study. A task's texts are taken as they are written."
        )
    else:
        study = TaskSource.for_a_study(_read(task, arguments), name_of(task), preset, scope or Scope(), ablation)
    opening = Opening(model, tokenizer, prompting, loading, dictionaries=as_dictionaries(dictionary))
    return Job(study, opening, Path(out), command_of("study", run_study, arguments), own, ray, quiet)


def forecast_study(model: Any = None, **arguments: Any) -> "Forecast":
    """Return what `run_study` would still have to do with these arguments, its memory, and its time. Writes nothing."""
    return unwrap(run_study)(model, **arguments).forecast()


def variable(
    model: Any,
    pairs: PairsLike | None = None,
    *,
    out: PathLike,
    hypothesis: Hypothesis | PathLike | None = None,
    name: str | None = None,
    digit: int = 1,
    within: Within = "subspace",
    component: str | None = None,
    at: str | int = "last",
    rank: int | None = None,
    steps: int = 200,
    count: int = 200,
    width: int | None = None,
    depths: Sequence[int] = (1,),
    test_widths: Sequence[int] = (),
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    hold_out: str | None = None,
    bos: bool = False,
    encoding: str | None = None,
    force: bool = False,
    seed: int = 0,
    experiments: Experiments = (),
    dictionary: Dictionaries = (),
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Variable:
    """Find the subspace, heads or neurons whose swap gives a text another's value of a variable, into the folder `out`.

    The variables are those of a `hypothesis` or its file, or the one that your `pairs` show, or in sums the one of that
    `name` at one `digit` of the answer. `within` says what is searched, and `component` and `rank` fix a subspace's.
    `count` pairs test it, and as many sums of each of `test_widths`. With `force`, a hypothesis is tested even on a
    model that cannot do its task. Run it again to resume.
    """
    arguments = dict(locals())
    place = as_place(at)
    if place in ("all", "changed") or (isinstance(place, tuple) and len(place) > 1):
        raise CarrylensError("A variable is swapped at one token. Give last, a position, or a span.")
    sizes = variable_sizes(count, place, component, rank, steps, within)
    scope = Scope(seed=seed, force=force)
    study: Source
    if pairs is None and hypothesis is None:
        from carrylens.addition.variable_source import SumVariable

        _require_no_pairs(arguments)
        study = SumVariable.of(name or "carry", digit, sorted(set(depths)), width, test_widths, sizes, seed)
    elif name or width or test_widths or (digit, tuple(depths)) != (1, (1,)):
        raise CarrylensError("A name, a digit, widths and depths are for the variables of sums. Leave them out.")
    elif pairs is None:
        _require_no_pairs(arguments | {"bos": False})
        if prompting not in (None, Prompting()):
            raise CarrylensError("Prompts are for sums. A hypothesis's texts are taken as its function writes them.")
        label = name_of(hypothesis) if isinstance(hypothesis, str | os.PathLike) else "a hypothesis"
        study = HypothesisSource.for_a_hypothesis(as_hypothesis(hypothesis), label, sizes, scope, bos)
    elif hypothesis is None:
        study = PairsSource.for_pairs(_read(pairs, arguments | {"metric": "probability"}), name_of(pairs), sizes, scope)
    else:
        raise CarrylensError("A hypothesis draws its own pairs. Give either it or the pairs.")
    opening = Opening(model, tokenizer, prompting, loading, dictionaries=as_dictionaries(dictionary))
    job = Job(
        study, opening, Path(out), command_of("variable", variable, arguments), as_experiments(experiments), quiet=quiet
    )
    return cast(Variable, job.run())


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
    digit: int = 1,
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

    Without `pairs` it is the carry's circuit, at one `digit` of the answer, from `count` pairs of one `depth`, tested
    on as many fresh ones. Given pairs are split as in a study. `size` fixes the circuit's size, and `steps` refine it.
    `edges`, as names or a graph file, or `nodes` are a circuit of your own to test. With `out`, the results are saved
    and the work resumes. What is left out of a circuit carries what it did in the base, or with that `ablation`, its
    mean. `edits` hold in every pass.
    """
    arguments = dict(locals())
    check_size("count", count, least=2)
    search = CircuitSearch(
        level=level, method=method, ablation=ablation, size=size, keep=keep, steps=steps, candidates=candidates
    )
    search, files = _with_named_parts(search, edges, nodes)
    held = as_edits(edits)
    digest = hashlib.sha256(repr((search, code_digest(held))).encode()).hexdigest()[:16]
    sizes = {"circuit_pairs": count if pairs is None else MOST["count"], "mask_steps": steps, "left_out": ablation}
    settings: dict[str, Any] = {"kind_name": CIRCUIT, "search": search, "edits": held}
    study: Source
    if pairs is None:
        from carrylens.addition.source import Sums
        from carrylens.api.sum_inputs import check_digit

        _require_no_pairs(arguments | {"metric": callable(metric)})
        check_digit(digit)
        check_choice(metric := str(metric or "logit-difference"), get_args(MetricName))
        about = {"name": "the carry", "digest": f"{digest} {depth} {digit} {width} {metric}", "counts": [count, count]}
        study = Sums(
            width=width,
            digit=digit - 1,
            metric=metric,
            scope=Scope(seed=seed),
            fixed=sizes | {"groups": [depth]},
            about=about,
            **settings,
        )
    elif digit != 1:
        raise CarrylensError("A digit is for the carry's circuit. With pairs of your own, leave it out.")
    else:
        study = TaskSource.for_a_circuit(_read(pairs, arguments), name_of(pairs), digest, fixed=sizes, **settings)
    opening = Opening(model, tokenizer, prompting, loading)
    if out is None:
        from carrylens.study.running import measure_without_a_folder

        study, opening = study.opened(opening, quiet)
        tables = measure_without_a_folder(study, opening, quiet)
    else:
        tables = Job(study, opening, Path(out), command_of("circuit", circuit, arguments), quiet=quiet).run().tables
    return Circuit(tables["circuit"], study.about.get("make_up", ()), input_paths(model, pairs, *files))


def _with_named_parts(
    search: CircuitSearch, edges: PathLike | Iterable[str], nodes: Names
) -> tuple[CircuitSearch, list[str]]:
    """Return the search with the circuit that the user has named, if any, and the graph file that it came from."""
    if edges and nodes:
        raise CarrylensError("A circuit is made of edges or of nodes. Leave out one of them.")
    if nodes:
        return replace(search, level="nodes", named=tuple(map(str, as_components(nodes)))), []
    if not edges:
        return search, []
    listed = [os.fspath(edges)] if isinstance(edges, str | os.PathLike) else list(edges)
    if len(listed) == 1 and ">" not in str(listed[0]):
        file = read_mib(Path(listed[0]))
        return replace(search, level="edges", named=file.edges, file=file), listed
    return replace(search, level="edges", named=tuple(map(split_edge, listed))), []


def _read(pairs: PairsLike, arguments: Mapping[str, Any]) -> Task:
    return read_task(pairs, **{name: arguments[name] for name in _READING if name in arguments})


def _require_no_pairs(arguments: Mapping[str, Any], *others: str) -> None:
    """Refuse the settings that only a user's own pairs have."""
    for name in (*_READING, *others):
        if arguments.get(name):
            raise CarrylensError(
                f"--{name.replace('_', '-')} is for pairs of your own. Give those too, or leave it out."
            )
