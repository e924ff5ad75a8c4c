"""A circuit that was found: its summaries, its sentence, its drawing and its curve of faithfulness."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from carrylens.errors import CarrylensError
from carrylens.methods.circuits.graph import to_mib
from carrylens.methods.circuits.settings import MIB_SHARES
from carrylens.report.drawing import BLUE, GREEN, GREY, RED, Figure, curves, sample_sizes
from carrylens.report.export import Files, export, figure_files
from carrylens.report.graph import circuit_figure, strongest_path
from carrylens.report.patches import signed_share
from carrylens.storage import check_not_an_input, write_atomically
from carrylens.study.intervals import Estimate, summarise

_CONTROLS = ("random", "cut", "random cut")
_CHOSEN = ("named", "refined", "ranked")


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The edges or nodes that are enough for a task, and how much of it they keep. It is made from a search's table.

    `parts` lists the leading edges or nodes, and those of the circuit. `faithfulness` has a row for each circuit that
    was run, and `summary` the figures of the chosen one, with `cpr` and `cmd`.
    """

    _rows: pd.DataFrame
    _split: Sequence[str] = ()
    _inputs: tuple[Path, ...] = ()

    @cached_property
    def runs(self) -> pd.DataFrame:
        """Return the metric of each circuit that was run on each test pair, with its `effect` beside the `whole`."""
        runs = self._rows[self._rows["kind"].notna()]
        # An early release drew controls that could hardly move, and so are no evidence.
        runs = runs if "controls" in runs else runs[~runs["kind"].isin(("random", "cut"))]
        return runs.assign(effect=runs["metric"] - runs["base"], whole=runs["source"] - runs["base"])

    @cached_property
    def patches(self) -> pd.DataFrame:
        """Return the effect of each listed part. One that is `exact` has a row for each test pair."""
        return self._rows[self._rows["kind"].isna()].astype({"exact": bool, "in_circuit": bool})

    @cached_property
    def faithfulness(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"kind": kind, "size": int(size), **signed_share(own["effect"], own["whole"])._asdict()}
            | {"metric": own["metric"].mean()}
            for (kind, size), own in self.runs.groupby(["kind", "size"], sort=False)
        )

    @cached_property
    def summary(self) -> dict[str, Any]:
        about = {"level": self._level, "fresh": bool(self._rows.iloc[0].get("fresh", True)), "split": list(self._split)}
        return about | _summary(self.runs, self.faithfulness)

    @cached_property
    def figures(self) -> tuple[Figure, Figure]:
        """Return the drawing, and the curve of faithfulness by size."""
        first = self._rows.iloc[0]
        drawing = circuit_figure(
            self._effects, json.loads(first.get("prompt", "[]")), first.get("measure"), self.summary["size"]
        )
        return drawing, _curve(self.runs, self.faithfulness, self._level)

    @cached_property
    def _effects(self) -> pd.DataFrame:
        return _effects(self.patches, self.runs, self._rows.iloc[0].get("measure") == "probability")

    @property
    def strongest_path(self) -> list[str]:
        """Return the parts on the route to the logits whose weakest helpful edge is the strongest."""
        return strongest_path(self._effects)

    @property
    def parts(self) -> pd.DataFrame:
        return self.figures[0].table

    @property
    def chart(self) -> Any:
        """Return the drawing, as an Altair chart."""
        return self.figures[0].themed

    @property
    def curve(self) -> Any:
        """Return the curve of faithfulness by size, as an Altair chart."""
        return self.figures[1].themed

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawing (.svg, .png, .pdf), its table (.csv, .tex), or the graph file of MIB (.json)."""
        check_not_an_input(Path(path), self._inputs)
        if Path(path).suffix.lower() != ".json":
            export(self.figures[0], Path(path))
        elif "graph" in self._rows:
            write_atomically(Path(path), to_mib(self._rows["graph"].iloc[0]))
        else:
            raise CarrylensError("A graph file holds edges, and this circuit has nodes. Save it as .csv.")

    def _files(self) -> Files:
        files = figure_files(self.figures[0]) | figure_files(self.figures[1]) | {"circuit.txt": f"{self}\n"}
        return files | ({"graph.json": to_mib(self._rows["graph"].iloc[0])} if "graph" in self._rows else {})

    @property
    def _first_pair(self) -> Mapping[str, Any] | None:
        """Return the tokens of the first pair, if the pairs were a user's own."""
        first = self._rows.iloc[0]
        return json.loads(first["first_pair"]) if first["prompt"] == "[]" else None

    @property
    def _level(self) -> str:
        return "nodes" if "node" in self._rows else "edges"

    def __repr__(self) -> str:
        return _sentence(self.summary, self._level)

    def _repr_html_(self) -> str:
        return f"<p>{escape(repr(self))}</p>{self.figures[0].as_html()}"


def _effects(rows: pd.DataFrame, runs: pd.DataFrame, of_probability: bool) -> pd.DataFrame:
    """Summarise the effect of each part, largest first. An estimate has no interval."""
    keys = [name for name in ("sender", "receiver", "node") if name in rows]
    about = rows.groupby(keys, sort=False)[["exact", "score", "in_circuit", "tokens"]].first()
    table = (
        summarise(rows, keys, "effect", Estimate.change if of_probability else Estimate.mean)
        .join(about, on=keys)
        .rename(columns={"value": "effect"})
    )
    table.loc[~table["exact"], ["low", "high", "n"]] = np.nan
    table["helps"] = table["effect"] * runs["whole"].mean() >= 0
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _summary(runs: pd.DataFrame, table: pd.DataFrame) -> dict[str, Any]:
    total = int(runs["total"].iloc[0])
    chosen = table[table["kind"].isin(_CHOSEN)].iloc[0]
    at_its_size = table[table["size"] == chosen["size"]].set_index("kind")["value"].reindex(_CONTROLS)
    found = {"how": chosen["kind"], "size": int(chosen["size"]), "total": total, "pairs": int(chosen["n"])}
    found |= {"kept": chosen["value"], "kept_low": chosen["low"], "kept_high": chosen["high"]}
    found |= {"random_kept": at_its_size["random"]}
    found |= {"lost": 1 - at_its_size["cut"], "random_lost": 1 - at_its_size["random cut"]}
    found |= {"metric": chosen["metric"], "base": runs["base"].mean(), "source": runs["source"].mean()}
    if "ablation" in runs:
        found["ablation"] = runs["ablation"].iloc[0]
    if (table["kind"] == "most helpful").any():
        values = table.set_index(["kind", "size"])["value"]
        helpful, largest = (
            np.array([values[kind, max(1, int(share * total))] for share in MIB_SHARES])
            for kind in ("most helpful", "largest")
        )
        found |= {"cpr": np.trapezoid(helpful, MIB_SHARES), "cmd": np.trapezoid(np.abs(1 - largest), MIB_SHARES)}
    return {
        name: (float(each) if np.isfinite(each) else None) if isinstance(each, float) else each
        for name, each in found.items()
    }


def _sentence(found: dict[str, Any], noun: str) -> str:
    circuit = f"A circuit of {found['size']:,} of the {found['total']:,} {noun} ({found['size'] / found['total']:.2%})"
    if found["kept"] is None or (found["kept_low"] is None and found["pairs"] > 1):
        return (
            f"{circuit} cannot be judged: on the {found['pairs']} test pairs, the source does not clearly change the "
            "metric. More pairs may show a change."
        )
    if found["pairs"] > 1:
        kept = Estimate(found["kept"], found["kept_low"], found["kept_high"], found["pairs"]).percent()
        pairs = f"{found['pairs']} fresh pairs"
    else:
        kept = f"{found['kept']:z.0%}"
        pairs = "one fresh pair" if found["fresh"] else "the one pair that it was found on, which is no test"
    start = "mean activations" if found.get("ablation") == "mean" else "the base"
    sentence = f"{circuit} keeps {kept} of the change from {start} to the source, on {pairs}."
    if found["lost"] is None:
        return sentence
    heads = "its edges to and from heads" if noun == "edges" else "its heads"
    return (
        f"{sentence} With other heads of the same layers in the place of its own, it keeps "
        f"{found['random_kept']:z.0%}. Cutting {heads} out of the whole model loses {found['lost']:z.0%}, and the "
        f"same cut at those other heads loses {found['random_lost']:z.0%}."
    )


def _curve(runs: pd.DataFrame, table: pd.DataFrame, noun: str) -> Figure:
    names = {"largest": "largest scores", "most helpful": "most helpful scores"} | dict.fromkeys(_CHOSEN, "the circuit")
    names["random"] = "other heads"
    shown = table[~table["kind"].str.endswith("cut")].replace({"kind": names}).rename(columns={"size": noun})
    shades = {"the circuit": RED, "largest scores": BLUE, "most helpful scores": GREEN, "other heads": GREY}
    chart = curves(shown, noun, "kind", "share of the change kept", shares=False, rule=1, log_x=True, fixed=shades)
    carried = "their mean" if "ablation" in runs else "what they carried in the base"
    caption = (
        f"The source is run with only so many {noun}; all others carry {carried}. At 100% the circuit does what the "
        f"whole model does, and at 0% what it does with no {noun}. {sample_sizes(table, 'pairs')}."
    )
    if (table["kind"] == "random").any():
        caption += " The control is the same circuit, with each head replaced by another of its layer."
    return Figure("faithfulness", "How much a circuit keeps", caption, table, chart)
