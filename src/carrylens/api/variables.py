"""Finding the subspace that holds a variable."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast, get_args

from carrylens.api.inputs import PathLike, as_place, check_choice
from carrylens.api.results import Variable
from carrylens.api.stored import finish
from carrylens.api.tasks import TaskInput, checked_on, require_same_task
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError, check_size
from carrylens.experiments.lists import VARIABLE_EXPERIMENTS
from carrylens.methods.opening import Opening
from carrylens.prompting import Prompting
from carrylens.study.design import Design, joined
from carrylens.study.folder import claim
from carrylens.study.manifest import VARIABLE, TaskRequest
from carrylens.study.task_settings import task_digest
from carrylens.study.variable_settings import STEPS, VariableSettings, from_pairs
from carrylens.tasks.reading import PairsLike


def variable(
    model: Any,
    pairs: PairsLike | None = None,
    *,
    out: PathLike,
    name: str | None = None,
    component: str | None = None,
    at: str | int = "last",
    rank: int | None = None,
    steps: int = STEPS,
    count: int = 200,
    width: int | None = None,
    depths: Sequence[int] = (1,),
    test_widths: Sequence[int] = (),
    columns: Sequence[str] = (),
    spans: Sequence[str] = (),
    hold_out: str | None = None,
    bos: bool = False,
    encoding: str | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Variable:
    """Learn the smallest subspace whose swap gives the base the source's value of a variable, into the folder `out`.

    The variable is that of your `pairs`, or in sums the one of that `name`: carry, borrow or column-sum. A target is
    what the base should answer once it has the source's value. `component` and `rank` fix what is otherwise searched
    for. `count` pairs test it, and as many sums of each of `test_widths`. Run it again to resume.
    """
    check_size("count", count, least=16)
    place = as_place(at)
    if place in ("all", "changed") or (isinstance(place, tuple) and len(place) > 1):
        raise CarrylensError("A subspace is swapped at one token. Give last, a position, or a span.")
    given = TaskInput(pairs, columns, spans, None, None, bos, encoding, hold_out=hold_out)
    opening = Opening(model, tokenizer, prompting, loading)
    flags: dict[str, Any] = {
        "component": component,
        "at": at,
        "rank": rank,
        "steps": steps,
        "count": count,
        "seed": seed,
    }
    sections: dict[str, Any] = {}
    if pairs is None:
        given.require_nothing()
        from carrylens.addition.arithmetic.sampling import check_depth
        from carrylens.addition.arithmetic.tasks import VariableName, in_words
        from carrylens.addition.opening import SumOpening
        from carrylens.addition.variables import from_sums

        name = cast(VariableName, name or "carry")
        check_choice(name, get_args(VariableName))
        width = check_depth(max(depths, default=0), width)
        check_depth(min(depths))
        opening = SumOpening(model, tokenizer, prompting, loading)
        draw = from_sums(name, sorted(set(depths)), width, test_widths, count, seed, opening.group)
        sections["prompting"] = opening.found[1].settled()
        flags |= {"name": name, "width": width, "depths": sorted(set(depths)), "test_widths": list(test_widths)}
        usual = asdict(Prompting().settled())
        flags |= {key: value for key, value in asdict(sections["prompting"]).items() if value != usual[key]}
        what = in_words(name)
        asked = TaskRequest(
            name=what, digest=f"{name} {width} {flags['depths']} {count}", seed=seed, counts=[], parts=[], flags=flags
        )
    else:
        if name or width or test_widths or tuple(depths) != (1,):
            raise CarrylensError("A name, widths and depths are for the variables of sums. With pairs, leave them out.")
        task = replace(given, metric="probability").read()
        draw, counts, make_up = from_pairs(task, count, seed)
        opening = checked_on(task, make_up, opening, quiet)
        flags |= {"pairs": given.name} | given.flags(replace(task, metric="logit-difference"))
        what = "the variable"
        asked = TaskRequest(
            name=given.name,
            digest=f"{task_digest(task)} {count}",
            seed=seed,
            counts=counts,
            parts=[],
            flags=flags,
            make_up=make_up,
        )
    settings = VariableSettings(
        what=what,
        draw=draw,
        at=place,
        component=component,
        rank=rank,
        steps=steps,
        seed=seed,
        widths=tuple(dict.fromkeys(test_widths)),
    )
    design = Design(VARIABLE_EXPERIMENTS, (), settings)
    with claim(Path(out), VARIABLE) as folder:
        if not folder.is_new:
            require_same_task(folder, asked.digest, seed)
        folder.require(**sections)
        joined(folder, design.entries)
        from carrylens.study.running import measure

        tables = measure(design, {"kind": VARIABLE, "task": asked, **sections}, opening, folder, None, quiet)
        return cast(Variable, finish(folder, (), tables, task=asked))
