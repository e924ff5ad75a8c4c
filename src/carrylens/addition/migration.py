"""Which units of a study of the carry, stored in format 1 or 2, today's rules would measure otherwise. No torch."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import pandas as pd

from carrylens.addition.carry_heads import TOP, CarryHeads
from carrylens.addition.repair.plan import REPAIRS, Plan
from carrylens.errors import NoEvidence
from carrylens.sites import as_heads
from carrylens.study.manifest import FITTED, unit_paths
from carrylens.study.record import Record

if TYPE_CHECKING:
    from carrylens.study.folder import RunFolder


def _give_today_s_keys(folder: RunFolder) -> None:
    """Format 1 gave a few units a key that is now used for less."""
    if "last-token" in folder.manifest.asked.parts and folder.manifest.sizes["method"] == "screen":
        for path in unit_paths(folder, "sites", "sites_confirmation", "mediation"):
            if match := re.fullmatch(r"((?:attention|mlp|residual)(?:-digit|-last)?)(-[0-9]+)?", path.stem):
                path.replace(path.with_stem(f"{match[1]}-exact{match[2] or ''}"))
    for path, rows in _units(folder, "answers"):
        is_fitted = rows["repair"].isin(FITTED)
        if is_fitted.any() and re.match("add-[0-9]", path.stem):
            for name, part in rows[is_fitted].groupby("repair"):
                folder.write_unit("answers", path.stem.replace("add", f"add-{name}"), part)
            folder.write_unit("answers", path.stem, rows[~is_fitted])


def outdated_in_format_2(folder: RunFolder) -> Iterator[Path]:
    """Screens of queries and keys could miss, and unreliable heads were edited."""
    if folder.manifest.format == 1:
        _give_today_s_keys(folder)
    if folder.manifest.sizes.get("method") == "screen":
        yield from (path for path in unit_paths(folder, "sites*") if path.stem.startswith(("query", "key")))
    found = {table: [rows for _, rows in _units(folder, table)] for table in CarryHeads.tables}
    record = Record(folder.manifest, {table: pd.concat(parts) for table, parts in found.items() if parts})
    for path, rows in _units(folder, "ablation", "mediation"):
        first = rows.iloc[0]
        edited = rows.query("method == 'zero'")["heads"].iloc[0] if "heads" in rows else rows["frozen"].max()
        if edited.split() != _to_edit(record.of(op=first["op"]), first["depth"]):
            yield path
    plans = [(path, rows.iloc[0]) for path, rows in _units(folder, "plans")]
    outdated = [(path, plan) for path, plan in plans if not _is_today_s(plan, record)]
    names = {(plan["op"], plan["repair"]) for _, plan in outdated}
    for path, rows in _units(folder, "answers", "chains", "controls"):
        if names & set(zip(rows["op"], rows["repair"], strict=True)):
            yield path
    # The plans go last: after an interruption, only they can still tell which answers are outdated.
    yield from (path for path, _ in outdated)


def _to_edit(run: Record, depth: int) -> list[str]:
    with suppress(NoEvidence):
        return cast(CarryHeads, run.heads).to_edit(depth)
    return []


def _is_today_s(plan: pd.Series, record: Record) -> bool:
    """A fit chooses among all heads, and a user's plan is the user's choice."""
    name = plan["repair"]
    if name not in REPAIRS:
        return "repair-controls" in record.manifest.experiments
    if name in FITTED or (name in record.manifest.asked.plans and plan["op"] == "+"):
        return True
    found = record.of(op=plan["op"]).heads
    edited = Plan.from_json(json.loads(plan["plan"])).carry_heads
    return all(list(heads) == as_heads(found.reliable(depth)[:TOP]) for depth, heads in edited.items())


def _units(folder: RunFolder, *tables: str) -> Iterator[tuple[Path, pd.DataFrame]]:
    for path in unit_paths(folder, *tables):
        if (rows := folder.read_unit(path.parent.name, path.stem)) is not None:
            yield path, rows
