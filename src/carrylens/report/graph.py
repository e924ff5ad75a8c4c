"""The drawing of a circuit. Graphviz lays it out in layers, and leads each edge around the boxes in its way."""

from collections.abc import Sequence
from math import inf
from typing import Annotated, Any

import altair as alt
import numpy as np
import pandas as pd
from pandas import DataFrame
from scipy.interpolate import BPoly

from carrylens.methods.circuits.graph import EMBED, LOGITS
from carrylens.report.drawing import BLUE, GREY, RED, Figure, data, dots
from carrylens.report.patches import MEASURES

_DRAWN = 30
_POINTS_ON_A_CURVE = 7
# In pixels, which Graphviz calls points.
_BOX = (54, 17)
_INCH = 72


def strongest_path(table: DataFrame) -> list[str]:
    """Return the parts from the embedding to the logits, along the route whose weakest helpful edge is the strongest.

    If only a later part has such a route, it starts there.
    """
    if "node" in table:
        return []
    edges = _with_targets(table[table["helps"] & table["in_circuit"]])
    # For each part that reaches the logits: the weakest edge of its best route, and that route.
    routes: dict[str, tuple[float, list[str]]] = {LOGITS: (inf, [LOGITS])}
    for _ in range(edges["sender"].nunique()):
        before = dict(routes)
        for edge in edges[edges["target"].isin(routes)].itertuples():
            weakest, route = routes[edge.target]
            if (strength := min(weakest, abs(edge.effect))) > routes.get(edge.sender, (0,))[0]:
                routes[edge.sender] = (strength, [edge.sender, *route])
        if routes == before:
            break
    return (routes.get(EMBED) or max(routes.values(), key=lambda each: len(each[1])))[1]


def circuit_figure(table: DataFrame, tokens: Sequence[str], measure: str | None, size: int) -> Figure:
    """Draw the largest edges of a circuit of this `size`. With the texts' last `tokens`, each says where it acts."""
    unit = f"change in the {MEASURES.get(measure or '', 'metric')}"
    listed = table.drop(columns="tokens")
    if "node" in table:
        leaders = table[table["exact"]].rename(columns={"effect": "value"})
        chart = dots(leaders, "node", None, unit, shares=False, rule=0, unit=".3~g")
        return Figure("circuit", "The leading nodes", "Each is patched exactly.", listed, chart)
    connected = table[table["in_circuit"]]
    edges = _with_targets((table if connected.empty else connected).head(_DRAWN)).reset_index(drop=True)
    edges = edges.assign(
        edge=edges["sender"] + " → " + edges["receiver"],
        size=edges["effect"].abs(),
        sign=edges["helps"].map({True: "towards the source", False: "away from it"}),
        measured=edges["exact"].map({True: "exactly", False: "by gradients"}),
        acts_at=[
            ", ".join(tokens[int(at)] for at in own.split()) if tokens else "any token" for own in edges["tokens"]
        ],
    )
    caption = (
        f"The {len(edges)} largest edges, from the embedding at the top to the logits at the bottom. A thicker line "
        "has "
        f"a larger effect, which is the {unit} when that receiver alone reads that sender from the source. Point at an "
        "edge for its figures."
    )
    if connected.empty:
        caption += " These are the whole model's, since the circuit has no path to the logits."
        return Figure("circuit", "The model's largest edges", caption, listed, _drawing(edges, unit))
    if len(connected) < size:
        caption += (
            f" Of the circuit's {size:,} edges, {len(connected):,} lie on a path from the embedding to the logits, and "
            "only those are marked in its table."
        )
    return Figure("circuit", "The circuit", caption, listed, _drawing(edges, unit))


def _with_targets(edges: DataFrame) -> DataFrame:
    """Name the part that each edge leads to, whether into its query, its key or its value."""
    return edges.assign(target=edges["receiver"].str.replace(r"\..*", "", regex=True))


def _laid_out(edges: DataFrame) -> tuple[DataFrame, DataFrame]:
    """Return the middle of each `part`'s box, and the points along each edge, by its `number`."""
    import pygraphviz

    graph = pygraphviz.AGraph(directed=True, strict=False, nodesep=0.1, ranksep=0.22)
    graph.node_attr.update(shape="box", label="", fixedsize=True, width=_BOX[0] / _INCH, height=_BOX[1] / _INCH)
    for edge in edges.itertuples():
        graph.add_edge(edge.sender, edge.target, key=str(edge.Index), dir="none")
    graph.layout("dot")
    boxes = DataFrame([(str(node), *_points(node)[0]) for node in graph.nodes()], columns=["part", "x", "y"])
    lines = []
    for edge in edges.itertuples():
        controls = _points(graph.get_edge(edge.sender, edge.target, str(edge.Index)))
        # Each cubic piece has four control points, and shares its last with the next piece.
        pieces = np.stack([controls[start : start + 4] for start in range(0, len(controls) - 1, 3)], 1)
        count = pieces.shape[1]
        curve = BPoly(pieces, range(count + 1))(np.linspace(0, count, count * _POINTS_ON_A_CURVE + 1))
        lines.append(DataFrame(curve.round(1), columns=["x", "y"]).assign(number=edge.Index).reset_index(names="order"))
    return boxes, pd.concat(lines)


def _points(placed: Any) -> Annotated[np.ndarray, "points 2"]:
    return np.array([point.split(",") for point in placed.attr["pos"].split()], float)


def _drawing(edges: DataFrame, unit: str) -> Any:
    boxes, lines = _laid_out(edges)
    width, height = (max(boxes[axis].max() + side, lines[axis].max()) for axis, side in zip("xy", _BOX, strict=True))
    x = alt.X("x:Q", scale=alt.Scale(domain=[0, width], nice=False), axis=None)
    y = alt.Y("y:Q", scale=alt.Scale(domain=[0, height], nice=False), axis=None)
    about = ["edge", "effect", "size", "sign", "measured", "acts_at"]
    signs = alt.Scale(domain=["towards the source", "away from it"], range=[RED, BLUE])
    routes = alt.Chart(lines).transform_lookup(
        "number", alt.LookupData(data(edges[about]).reset_index(), "index", about)
    )
    routes = routes.mark_line(opacity=0.55).encode(
        x=x,
        y=y,
        order="order:Q",
        detail="number:N",
        color=alt.Color("sign:N", scale=signs, title=None),
        strokeWidth=alt.StrokeWidth("size:Q", scale=alt.Scale(range=[0.6, 7]), legend=None),
        tooltip=["edge:N", alt.Tooltip("effect:Q", title=unit, format="+.3g"), "measured:N", "acts_at:N"],
    )
    # A box is given in the layout's own units, so that it scales with the edges.
    corners = boxes.assign(x=boxes["x"] - _BOX[0] / 2, x2=boxes["x"] + _BOX[0] / 2)
    frames = alt.Chart(corners).mark_rect(height=_BOX[1], cornerRadius=4, opacity=1, stroke=GREY)
    shade = alt.condition("test(/MLP/, datum.part)", alt.value("#fdf0d5"), alt.value("#ffffff"))
    frames = frames.encode(x=x, x2="x2:Q", y=y, fill=shade, tooltip=["part"])
    names = alt.Chart(boxes).mark_text(fontSize=11, color="#1c2430").encode(x=x, y=y, text="part:N")
    return alt.layer(routes, frames, names).properties(
        width=round(width), height=round(height), usermeta={"least_width": round(0.85 * width)}
    )
