"""Each command's result on standard output, as text and tables or as one JSON document."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import accumulate
from math import isnan
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from carrylens.methods.patching.pairs import pair_in_words
from carrylens.sites import MANY, place_name

if TYPE_CHECKING:
    from carrylens import Circuit, Explanation, Plan, Problem, Profile, Result, Study, Tuning
    from carrylens.addition.arithmetic.reader import Reading
    from carrylens.api.analysis import Checkup
    from carrylens.study.running import Forecast


def printable(text: str) -> str:
    """Control characters from a file or a model's name must not reach the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def print_lists(lists: Mapping[str, Iterable[Any]]) -> None:
    """Print one JSON object of lists, written item by item, so that none is held whole."""
    for number, (key, items) in enumerate(lists.items()):
        print("], " if number else "{", json.dumps(key), ": [", sep="", end="")
        sys.stdout.writelines((", " if index else "") + json.dumps(item) for index, item in enumerate(items))
    print("]}")


def records(frame: Any) -> list[dict[str, Any]]:
    """Return a data frame's rows, with null for what is missing or endless."""
    return json.loads(frame.to_json(orient="records", double_precision=12))


def print_sentences(sentences: Iterable[str], bullet: str = "") -> None:
    width = min(get_terminal_size().columns, 110)
    wrapper = textwrap.TextWrapper(width, bullet, " " * len(bullet), break_long_words=False, break_on_hyphens=False)
    for sentence in sentences:
        print(wrapper.fill(printable(sentence)))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console().print(table)


_HEADS_SHOWN = 10
_PATCHES_SHOWN = 15


def study(found: Study, json: bool) -> None:
    if json:
        print_json(found.to_json())
        return
    counts = "; ".join(f"{count} {verdict}" for verdict, count in found._said.tally.items())
    print_sentences([found.answer, ""])
    rest = [sentence.removeprefix(found.answer).strip() for sentence in found.findings]
    print_sentences([*filter(None, rest), f"The claims that were measured: {counts or 'none'}."], "- ")
    print()
    report(found.report, json)


def several(runs: list[Tuning], out: Path, json: bool) -> None:
    if json:
        print_json({"runs": [run.to_json() for run in runs], "report": str(out / "report.html")})
        return
    rows = []
    for run in runs:
        heads = (", ".join(found) or "none" for found in (run.target_heads, run.detection_heads))
        tally = run._said.tally
        rows.append((run.folder.name, *heads, f"{tally.get('supported', 0)} of {sum(tally.values())}"))
    print_table(("run", "Target heads", "Detection heads", "claims supported"), rows)
    print()
    report(out / "report.html", json)


def checkup(found: Checkup, json: bool) -> None:
    if json:
        print_json(found.to_json())
        return
    model = found.model
    skill = found.first_digit
    lines = [
        "{name}: a {family} of {layers} layers with {heads} heads each, in {dtype} on {device}.".format(**model),
        f"Revision: {model['revision'] or 'unknown'}. " + ", ".join(" ".join(item) for item in found.system.items()),
        f"Numbers are spelled {found.spelling['rule']}: {found.spelling['tokens']}",
        f"The engine's shortcuts are {found.shortcuts}. Rounding alone moves the logits by {found.noise_floor:.2g}.",
    ]
    if skill is not None:
        lines.append(
            f"It {'can' if found.can_add else 'cannot'} add: {skill['value']:.0%} of {skill['n']} first digits are "
            f"right on the easiest sums. It reads {found.tokens_per_second:,.0f} tokens a second."
        )
    print_sentences([*lines, f"A study needs up to about {found.memory_gib:.1f} GiB.", ""])
    rows = [
        (row["site"], row["status"], *(f"{row[name]:.2g}" if name in row else "" for name in ("gap", "effect")))
        for row in found.sites
    ]
    print_table(("site", "beside plain hooks", "gap in logits", "on an effect of"), rows)


def forecast(found: Forecast, json: bool) -> None:
    if json:
        figures = {name: getattr(found, name) for name in ("seconds", "memory_gib", "tokens_per_second")}
        print_json(figures | {"units": records(found.units)})
        return
    tables = found.units.groupby("table", sort=False)["seconds"]
    print_table(("table", "units", "time"), ((name, len(part), _time(part.sum())) for name, part in tables))
    summary = (
        f"{len(found.units)} units are left to do. At the {found.tokens_per_second:,.0f} tokens a second just "
        f"measured, they take roughly {_time(found.seconds)}, in about {found.memory_gib:.1f} GiB."
    )
    print_sentences(["", summary])


def report(page: Path, json: bool, export: Path | None = None) -> None:
    if json:
        print_json({"report": str(page)})
    else:
        print(f"Report: {printable(str(page))}")
        if export is not None:
            print(f"Charts and tables: {printable(str(export))}")


def first_pair(result: Result | Circuit, json: bool, quiet: bool) -> None:
    """It is shown with the progress, before the work, and a JSON document holds it."""
    if result._first_pair and quiet and not json:
        print("\n".join(pair_in_words(result._first_pair)), end="\n\n")


def trace(result: Result, method: str, json: bool) -> None:
    table = result.summary.rename(columns={"value": "effect"})
    (site, at) = result.frame.loc[0, ["site", "at"]]
    part = site if site in MANY else "head"
    if json:
        effects = records(table.sort_values(["layer", part]))
        print_json({"site": site, "at": at, "method": method, "effects": effects, "first_pair": result._first_pair})
        return
    rows = [
        (
            place_name(getattr(row, "site", site), row.layer, getattr(row, part)),
            f"{row.effect:+.4f}",
            f"[{row.low:+.4f}, {row.high:+.4f}]",
            *("" if isnan(value) else f"{value:+.4f}" for value in (row.x_side, row.y_side, row.logit_difference)),
        )
        for row in table[table["exact"]].sort_values("effect", key=abs, ascending=False).head(_HEADS_SHOWN).itertuples()
    ]
    print_table((site, "effect", "95% interval", "x side", "y side", "logit diff."), rows)
    print(f"\nExact patches on {table['n'].max()} pairs. A study confirms the leaders on fresh ones.")


def patch(result: Result, settings: dict[str, Any], json: bool) -> None:
    from carrylens.report.patches import MEASURES, left_out

    table = result.summary.rename(columns={"value": "effect"})
    whole = result.frame.groupby("pair")["whole"].first()
    if json:
        ordered = table.sort_values(
            [name for name in ("layer", "head", *MANY, "position") if name in table], kind="stable"
        )
        found = {
            "pairs": len(whole),
            "left_out": int(table["left_out"].max()),
            "whole": float(whole.mean()),
            "effects": records(ordered),
        }
        print_json(settings | found | {"first_pair": result._first_pair})
        return
    rows = [
        (
            row.component + (f" at {getattr(row, 'place', row.position)} {row.token!r}" if "position" in table else ""),
            f"{row.effect:+.4f}",
            f"[{row.low:+.4f}, {row.high:+.4f}]" if row.n > 1 else "",
            "" if isnan(row.share) else f"{row.share:+.1%}",
        )
        for row in table[table["exact"]].head(_PATCHES_SHOWN).itertuples()
    ]
    print_table(("patched", "effect", "95% interval", "share"), rows)
    other = "base" if settings["direction"] == "noise" else "source"
    change = f"The {other} itself changes the {MEASURES[result.frame['metric'].iloc[0]]} by {whole.mean():+.4f}"
    pairs = "one pair" if len(whole) == 1 else f"{len(whole)} distinct pairs"
    print_sentences(
        ["", f"The largest exact patches, on {pairs}. {change}; a share is a part of that. {left_out(table)}"]
    )


def circuit(found: Circuit, json: bool) -> None:
    level = found.summary["level"]
    curve = found.faithfulness.rename(columns={"size": found.summary["level"]})
    if json:
        kinds = {"faithfulness": "largest", "random": "random", "most_helpful": "most helpful"}
        curves = {name: records(curve[curve["kind"] == kind].drop(columns="kind")) for name, kind in kinds.items()}
        print_json({level: records(found.parts), **curves, "circuit": found.summary, "first_pair": found._first_pair})
        return
    rows = [
        (
            f"{row.sender} > {row.receiver}" if level == "edges" else row.node,
            f"{row.effect:+.4f}",
            f"[{row.low:+.4f}, {row.high:+.4f}]" if row.n > 1 else "",
            "yes" if row.in_circuit else "no",
        )
        for row in found.parts[found.parts["exact"]].head(_PATCHES_SHOWN).itertuples()
    ]
    print_table((level[:-1], "exact effect", "95% interval", "in the circuit"), rows)
    areas = [
        f"{name.upper()} is {found.summary[name]:.3g}" for name in ("cpr", "cmd") if found.summary[name] is not None
    ]
    print_sentences(["", repr(found), *found.summary["split"]])
    if areas:
        print_sentences([f"Over all sizes, {' and '.join(areas)}."])


def profile(found: Profile, json: bool) -> None:
    if json:
        figures = {name: getattr(found, name) for name in ("part", "sentences", "shape", "explained")}
        print_json(figures | {"tokens": records(found.tokens), "texts": records(found.frame)})
    else:
        print_sentences(found.sentences)


def problems(reading: Reading[Problem], json: bool) -> None:
    for warning in reading.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if json:
        found = map(_problem, map(replace, reading.items))
        skipped = (each._asdict() for each in reading.skipped)
        print_lists({"problems": found, "skipped": skipped, "warnings": reading.warnings})
        return
    # Copies, since a problem keeps what it has worked out, and a million of those would fill the memory.
    for problem in map(replace, reading.items):
        print(f"{problem.x} {problem.op} {problem.y} = {problem.answer}  {problem.kind}")
    for line, reason in reading.skipped:
        print(f"Skipped line {line}: {printable(reason)}")
    print(f"{len(reading.items)} problems read, {len(reading.skipped)} lines skipped.")
    if negative := sum(problem.negative for problem in reading.items):
        print(f"{negative} have a negative answer, and so no kind: borrows are analysed only for x >= y.")


def plan(found: Plan, path: Path, json: bool) -> None:
    if json:
        print_json(found.to_json())
        return
    uses = f"The {found.repair} plan uses {len(found.heads)} heads and {found.fitted} fitted numbers."
    print_sentences([f"{uses} It is told {found.told}.", f"Saved to {path}"])


def answers(result: Result, json: bool) -> None:
    rows = result.frame
    correct = rows.drop_duplicates(["x", "op", "y"])["correct"]
    if json:
        shown = rows[["x", "op", "y", "output", "correct", "answer", "mistake", "wrote"]]
        print_json({"answers": records(shown), "accuracy": float(correct.mean())})
        return
    for row in rows.itertuples():
        note = "" if row.correct else f"  ({row.mistake}; it is {row.answer})"
        print(f"{row.x} {row.op} {row.y} = {row.output or repr(row.wrote)}{note}")
    repeats = "" if len(correct) == len(rows) else " A problem that is listed again counts once."
    print(f"{correct.sum()} of {len(correct)} right.{repeats}")


def explanation(found: Explanation, json: bool) -> None:
    digits = records(found.frame)
    if json:
        names = ["output", "mistake", "first_wrong_digit", "depends_on", "taken_from", "cause"]
        names += ["heads", "repair", "repaired"]
        told = {name: getattr(found, name) for name in names}
        print_json(_problem(found.problem) | told | {"correct": found.mistake is None, "columns": digits})
        return
    causes = ["cause"] if found.cause else []
    heads = [head for head in found.heads if f"{head}_column" in found.frame]
    rows = [
        (
            row["column"],
            f"{row['x']} {found.problem.op} {row['y']}" if row["x"] else "",
            row["state"],
            row["deciding_column"] or "",
            "yes" if row["carry_in"] else "no",
            row["digit"],
            found.output[start : start + len(row["digit"])],
            *(f"{row[f'{head}_column']} ({row[f'{head}_weight']:.2f})" for head in heads),
            *(row[name] for name in causes),
        )
        for start, row in zip(accumulate((len(row["digit"]) for row in digits), initial=0), digits, strict=False)
    ]
    print_sentences([*found.sentences, ""])
    for head, cells in found._sum.table.groupby("head", sort=False) if found._sum else ():
        print(f"Where {head} looks as the first digit is written:")
        texts = cells["digit"] + cells["attention"].map(lambda share: f" ({share:.0%})" if share >= 0.05 else "")
        grid = cells.assign(text=texts).pivot(index="line", columns="column", values="text").fillna("")
        for line in ("x", "y", "answer"):
            print("".join(f"  {text:<{texts.str.len().max()}}" for text in grid.loc[line]).rstrip())
        print()
    print_table(("col", "digits", "state", "decided\nin", "carry\nin", "right", "model", *heads, *causes), rows)
    print_sentences(["", "Under a head: the column it looks at most, and the weight, after the right digits so far."])


def _time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _problem(problem: Problem) -> dict[str, str]:
    return {"x": str(problem.x), "op": problem.op, "y": str(problem.y), "answer": problem.answer, "kind": problem.kind}
