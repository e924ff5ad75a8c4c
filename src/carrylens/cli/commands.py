"""The commands. Each turns its flags into one library call, which is imported only when it runs."""

import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Group, Parameter

import carrylens
from carrylens.arithmetic.problem import Op
from carrylens.cli.text import print_json, print_sentences, print_table, printable, records
from carrylens.engine.settings import DEFAULT_MODEL, At, Loading, Method, Prompting, TraceSite, place_name
from carrylens.repair.settings import Calibration, Repair
from carrylens.study.settings import Preset, Scope

app = App(
    name="carrylens",
    help="Find, test and repair the attention heads that carry digits in a language model's addition.",
    help_format="plaintext",
    default_parameter=Parameter(negative_iterable=(), negative_none=(), consume_multiple=True),
    suppress_keyboard_interrupt=False,
)

Json = Annotated[bool, Parameter(negative=(), help="Print one JSON document on standard output.")]
Quiet = Annotated[bool, Parameter(negative=(), help="Show no progress.")]
Source = Annotated[str, Parameter(allow_leading_hyphen=True)]
Prompts = Annotated[Prompting | None, Parameter(name="*", group=Group("Prompt", sort_key=2))]
Loads = Annotated[Loading | None, Parameter(name="*", group=Group("Model", sort_key=3))]
_ROWS_SHOWN = 10


@app.command
def study(
    model: str = DEFAULT_MODEL,
    *,
    out: Path | None = None,
    preset: Preset = "quick",
    plan: tuple[Path, ...] = (),
    scope: Annotated[Scope | None, Parameter(name="*", group=Group("Changes to the preset", sort_key=1))] = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Find the carry heads, test the paper's claims, and write a report. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    out
        The run folder; by default runs/MODEL-PRESET.
    preset
        quick takes minutes on two cores, standard about an hour, and paper needs a GPU.
    plan
        Plans from calibrate, to use instead of calibrating those repairs.
    """
    out = out or Path("runs") / f"{Path(model).name}-{preset}"
    found = carrylens.run_study(
        model, out=out, preset=preset, scope=scope, plans=plan, prompting=prompting, loading=loading, quiet=quiet
    )
    if json:
        return print_json(found.to_json())
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(found.verdicts["verdict"]).most_common())
    print_sentences([*found.findings, f"The paper's claims: {counts}."], "- ")
    return print(f"\nReport: {printable(str(found.report))}")


@app.command
def trace(
    model: str = DEFAULT_MODEL,
    *,
    pairs: Source | None = None,
    depth: int = 1,
    count: int = 32,
    width: int | None = None,
    op: Op = "+",
    site: TraceSite = "value",
    at: At = "digit",
    method: Method = "screen",
    candidates: int = 12,
    freeze: tuple[str, ...] = (),
    seed: int = 0,
    save: Path | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Patch each head or layer in turn, and show which ones move the carry.

    Parameters
    ----------
    model
        A hub id or a folder.
    pairs
        A file with the columns base,source, such as 44+23,44+28. Without it, pairs are sampled.
    depth
        The depth of the sampled pairs.
    count
        How many pairs to sample.
    width
        Their digits; by default twice the depth.
    op
        Sample sums (+) or differences (-).
    site
        The activation to patch.
    at
        Patch the changed digit, or the prompt's last token.
    method
        screen patches the leading heads of a gradient estimate; exact patches all.
    candidates
        How many heads a screen patches exactly.
    freeze
        Heads, such as L24H0, whose outputs stay the base's.
    seed
        Seeds the sample.
    save
        Also write the map (.svg, .png, .pdf) or its table (.csv, .tex).
    """
    sample: dict[str, Any] = {"pairs": pairs, "depth": depth, "count": count, "width": width, "op": op, "seed": seed}
    patch: dict[str, Any] = {"site": site, "at": at, "method": method, "candidates": candidates, "freeze": freeze}
    result = carrylens.trace(model, **sample, **patch, prompting=prompting, loading=loading, quiet=quiet)
    table = result.summary.rename(columns={"value": "effect"})
    if json:
        print_json({"site": site, "at": at, "method": method, "effects": records(table.sort_values(["layer", "head"]))})
    else:
        rows = [
            (place_name(site, r.layer, r.head), f"{r.effect:+.4f}", f"[{r.low:+.4f}, {r.high:+.4f}]")
            + tuple("" if value != value else f"{value:+.4f}" for value in (r.x_side, r.y_side, r.logit_difference))
            for r in table[table["exact"]].head(_ROWS_SHOWN).itertuples()
        ]
        print_table((site, "effect", "95% interval", "x side", "y side", "logit diff."), rows)
        print(f"\nExact patches on {table['n'].max()} pairs. A study confirms the leaders on fresh ones.")
    if save:
        result.save(save)


@app.command
def problems(file: Source, *, json: Json = False) -> None:
    """Show how a file of problems is read. Loads no model.

    Parameters
    ----------
    file
        Text, CSV, TSV, xlsx, JSON or JSON Lines; - is standard input.
    """
    reading = carrylens.read_problems(file)
    for warning in reading.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if json:
        found = [{"x": str(p.x), "op": p.op, "y": str(p.y), "answer": p.answer, "kind": p.kind} for p in reading.items]
        return print_json(
            {"problems": found, "skipped": [s._asdict() for s in reading.skipped], "warnings": reading.warnings}
        )
    for problem in reading.items:
        print(f"{problem.x} {problem.op} {problem.y} = {problem.answer}  {problem.kind}")
    for line, reason in reading.skipped:
        print(f"Skipped line {line}: {printable(reason)}")
    negative = sum(problem.negative for problem in reading.items)
    note = (
        f" {negative} have a negative answer, and so no kind: borrows are analysed only for x >= y." if negative else ""
    )
    return print(f"{len(reading.items)} problems read, {len(reading.skipped)} lines skipped.{note}")


@app.command
def calibrate(
    model: str = DEFAULT_MODEL,
    *,
    repair: Repair,
    out: Path,
    calibration: Annotated[Calibration | None, Parameter(name="*", group=Group("Calibration", sort_key=1))] = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Find a repair for a model and save it as a plan. Run it again to resume.

    Parameters
    ----------
    model
        A hub id or a folder.
    repair
        paper is told every carry; redirect and guided the deciding columns; blind only where the digits sit.
    out
        The plan's JSON file.
    """
    plan = carrylens.calibrate(
        model, repair, out=out, calibration=calibration, prompting=prompting, loading=loading, quiet=quiet
    )
    if json:
        return print_json(plan.to_json())
    about = f"The {repair} plan uses {len(plan.heads)} heads and {plan.fitted} fitted numbers. It is told {plan.told}."
    return print_sentences([about, f"Saved to {out}"])


@app.command
def solve(
    model: str = DEFAULT_MODEL,
    *,
    problems: Source,
    plan: Path | None = None,
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Let the model answer a file of problems, with a repair if a plan is given.

    Parameters
    ----------
    model
        A hub id or a folder.
    problems
        A file with a problem such as 356+247 on each line, or any format that the problems command reads.
    plan
        A plan from calibrate. It brings its own prompt.
    """
    rows = carrylens.solve(model, problems, plan=plan, prompting=prompting, loading=loading, quiet=quiet).frame
    if json:
        shown = rows[["x", "op", "y", "output", "correct", "answer", "mistake"]]
        return print_json({"answers": records(shown), "accuracy": float(rows["correct"].mean())})
    for row in rows.itertuples():
        print(
            f"{row.x} {row.op} {row.y} = {row.output or '?'}"
            + ("" if row.correct else f"  ({row.mistake}; it is {row.answer})")
        )
    return print(f"{rows['correct'].sum()} of {len(rows)} right.")


@app.command
def explain(
    problem: str,
    model: str | None = None,
    *,
    plan: Path | None = None,
    heads: tuple[str, ...] = (),
    prompting: Prompts = None,
    loading: Loads = None,
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Show one problem column by column: the chain, the model's mistake, and where its carry heads looked.

    Parameters
    ----------
    problem
        Such as 633331+266667.
    model
        A hub id or a folder; by default the plan's, or else HuggingFaceTB/SmolLM2-360M.
    plan
        Also answer with this repair.
    heads
        The heads to show, such as L24H0; by default the plan's, or those that a short search finds.
    """
    found = carrylens.explain(problem, model, plan=plan, heads=heads, prompting=prompting, loading=loading, quiet=quiet)
    digits, asked = records(found.frame), found.problem
    if json:
        document = {"x": str(asked.x), "op": asked.op, "y": str(asked.y), "answer": asked.answer, "kind": asked.kind}
        told = {
            name: getattr(found, name)
            for name in ("output", "mistake", "first_wrong_digit", "heads", "repair", "repaired")
        }
        return print_json(document | told | {"correct": found.mistake is None, "columns": digits})
    print_sentences([*found.sentences, ""])
    rows = [
        (
            row["column"],
            f"{row['x']} {asked.op} {row['y']}" if row["x"] else "",
            row["state"],
            row["deciding_column"] or "",
        )
        + ("yes" if row["carry_in"] else "no", row["digit"], found.output[index : index + 1])
        + tuple(f"{row[f'{head}_column']} ({row[f'{head}_weight']:.2f})" for head in found.heads)
        for index, row in enumerate(digits)
    ]
    print_table(("col.", "digits", "state", "decided\nin", "carry\nin", "right", "model", *found.heads), rows)
    return print_sentences(
        ["", "Under each head: the column that it looked at most, and the weight, given the right digits so far."]
    )


@app.command
def report(*folders: Path, out: Path | None = None, export: Path | None = None, json: Json = False) -> None:
    """Write a run's page again, or several runs side by side. Loads no model.

    Parameters
    ----------
    folders
        The run folders of finished studies.
    out
        The HTML file; by default the run's report.html, or comparison.html for several.
    export
        Also write every chart as SVG, PNG and PDF, and every table as CSV and LaTeX, into this folder.
    """
    page = carrylens.write_report(folders, out=out, export=export)
    return print_json({"report": str(page)}) if json else print(f"Report: {printable(str(page))}")
