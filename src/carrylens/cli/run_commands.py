"""The commands on any task: those that write a run folder or read one, and patching."""

import re
from inspect import signature
from pathlib import Path
from typing import Any

import carrylens
from carrylens.cli import show
from carrylens.cli.flags import FileName, Json, Switch, check_saving, with_flags_of
from carrylens.engine.settings import DEFAULT_MODEL
from carrylens.errors import CarrylensError
from carrylens.storage import check_ending, check_not_an_input, input_paths


@with_flags_of(carrylens.run_study, "calibration")
def study(
    model: str | None = None, *, out: Path | None = None, dry_run: Switch = False, json: Json = False, **flags: Any
) -> None:
    """Find how a model carries digits, or does a task of yours, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder; by default the first plan's, or else HuggingFaceTB/SmolLM2-360M.
    out
        The run folder; by default runs/MODEL-PRESET, or runs/MODEL-TASK-PRESET.
    task
        A file of text pairs to study in the place of the carry.
    by
        A column of that file, whose values sort the pairs into groups.
    ablation
        What is left out of a task's circuit carries what it carried in the base, or its mean.
    preset
        quick takes minutes on two cores, standard an hour or more, and paper needs a GPU.
    plans
        Plans from calibrate, to use instead of calibrating those repairs.
    ray
        Spread the work over a Ray cluster: HOST:PORT of its head, auto on one of its nodes, or local to start one.
    dry_run
        Only print the units of work, the memory needed, and the time estimated from a short measurement.
    """
    model = model or (carrylens.Plan.load(flags["plans"][0]).model if flags.get("plans") else DEFAULT_MODEL)
    names = [Path(model).name, Path(flags.get("task", "")).stem, flags.get("preset", "quick")]
    out = out or Path("runs") / "-".join(filter(None, names))
    if not dry_run:
        show.study(carrylens.run_study(model, out=out, **flags), json)
    elif flags.get("ray"):
        raise CarrylensError("A dry run measures this machine alone. Leave out --ray.")
    else:
        show.forecast(carrylens.forecast_study(model, out=out, **flags), json)


@with_flags_of(carrylens.variable)
def variable(
    model: str = DEFAULT_MODEL, *, out: Path | None = None, at: str = "last", json: Json = False, **flags: Any
) -> None:
    """Find the subspace, heads or neurons that hold each variable, beside controls. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    out
        The run folder, which also gets each subspace's file; by default runs/MODEL-NAME.
    hypothesis
        A Python file that sets HYPOTHESIS to a carrylens.Hypothesis.
    name
        A variable of a sum: carry (the default), borrow or column-sum.
    digit
        The digit of the sum's answer, counted from 1.
    within
        What is searched for each variable.
    force
        Go on even if the model cannot do the hypothesis's task.
    pairs
        A file of text pairs, whose target is what the base should answer once it has the source's value.
    component
        The activation, such as L25RES; by default every residual, attention block and MLP is searched.
    at
        The token: last, a position, or a span's last token.
    rank
        How many directions; by default the fewest, up to 32, that do nearly as well as any.
    steps
        The most steps of each fit. It stops sooner if its score stops rising.
    count
        Test pairs, at most.
    width
        The sums' digits; by default twice the deepest depth, and one more for each earlier digit.
    depths
        How far the sums' carries travel.
    test_widths
        Further widths to test at, with no new fit.
    seed
        Seeds the samples and the fits.
    """
    subject = Path(flags.get("pairs") or flags.get("hypothesis") or flags.get("name", "carry")).stem
    names = [Path(model).name, subject, *(str(flags[name]) for name in ("digit", "within") if name in flags)]
    out = out or Path("runs") / "-".join(names)
    place = int(at) if at.removeprefix("-").isdecimal() else at
    show.study(carrylens.variable(model, out=out, at=place, **flags), json)


def report(
    *folders: Path,
    out: Path | None = None,
    export: Path | None = None,
    column_width: float | None = None,
    json: Json = False,
) -> None:
    """Write a run's page again, or several runs in the same charts. Loads no model.

    Parameters
    ----------
    folders
        The run folders of finished studies, or of finished tunings.
    out
        The HTML file; by default the run's report.html, or comparison.html for several.
    export
        Also write every chart as SVG, PNG and PDF, and every table as CSV and LaTeX, into this folder, with
        captions, a methods paragraph and references.
    column_width
        Lay the exported charts out for a column of so many millimetres, such as 84.
    """
    show.report(carrylens.write_report(folders, out=out, export=export, column_width=column_width), json, export)


@with_flags_of(carrylens.patch)
def patch(
    model: str = DEFAULT_MODEL,
    *,
    pairs: FileName,
    at: tuple[str, ...] = ("all",),
    save: Path | None = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Patch each head or layer on pairs of any texts, and show which ones move the answer.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file with the columns base, source, target and foil, or clean, corrupted, answers and wrong_answers.
    site
        The activation to patch. With a dictionary, give feature.
    layers
        Patch that site in these layers only.
    at
        all, last, changed, one of the spans, or positions such as 3 or -2, counted from 0.
    method
        screen patches the largest of the gradient estimates; exact patches all.
    direction
        denoise gives the base's pass the source's activation, and noise gives the source's pass the base's.
    components
        Patch only these, exactly, such as L9H9 L8MLP L8H6.v, or files of subspaces.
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
    check_saving(save, pairs)
    spans = flags.get("spans", ())
    words = [word for given in at for word in ([given] if given in spans else re.split(r",|\s+(?=-?[0-9])", given))]
    places = [int(word) if re.fullmatch(r"\s*-?[0-9]+", word) else word for word in words if word]
    place = places[0] if len(places) == 1 and isinstance(places[0], str) else places
    result = carrylens.patch(model, pairs, at=place, **flags)
    show.first_pair(result, json, flags.get("quiet", False))
    settings = {name: each.default for name, each in signature(carrylens.patch).parameters.items()} | flags
    settings |= {"at": place, "metric": flags.get("metric") or result.frame["metric"].iloc[0]}
    if any(map(flags.get, ("components", "by_position", "path"))):
        settings["method"] = "exact"
    show.patch(
        result, {name: settings[name] for name in ("site", "at", "method", "metric", "candidates", "direction")}, json
    )
    if save:
        result.save(save)


@with_flags_of(carrylens.circuit)
def circuit(
    model: str = DEFAULT_MODEL, *, out: Path | None = None, save: Path | None = None, json: Json = False, **flags: Any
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
    digit
        For the carry, the digit of the answer, counted from 1.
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
        check_not_an_input(save, input_paths(model, flags.get("pairs"), *flags.get("edges", ())))
    found = carrylens.circuit(model, out=out, **flags)
    show.first_pair(found, json, flags.get("quiet", False))
    show.circuit(found, json)
    if save:
        found.save(save)


@with_flags_of(carrylens.profile)
def profile(
    model: str, part: str, *, at: str | None = None, save: Path | None = None, json: Json = False, **flags: Any
) -> None:
    """Describe what a head, neuron, feature or subspace responds to, and which tokens it promotes.

    Parameters
    ----------
    model
        A hub id or a folder.
    part
        Such as L9H9, L8N3, L4F123 with a dictionary, or the file of a subspace.
    pairs
        A file of text pairs, whose sources are read. Without it, the part is read on sums.
    by
        One or two columns of that file, against which its activity is shown.
    at
        last, peak, a position or a span. By default a neuron or a feature is read at its peak, and the rest at last.
    digit
        On sums, the digit of the answer that is being written, counted from 1.
    column
        On sums, the column whose two digits take every value; by default that digit's.
    width
        The sums' columns; by default one more than that.
    save
        Also write the chart (.svg, .png, .pdf) or its table (.csv, .tex).
    """
    check_saving(save, flags.get("pairs"))
    place = int(at) if at and at.removeprefix("-").isdecimal() else at
    found = carrylens.profile(model, part, at=place, **flags)
    show.profile(found, json)
    if save:
        found.save(save)
