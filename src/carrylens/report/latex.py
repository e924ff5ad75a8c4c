"""Short tables that wrap, floats with their captions, and references, for a paper in LaTeX."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from textwrap import wrap

import numpy as np
import pandas as pd

from carrylens.report.characters import escaped
from carrylens.report.drawing import Figure

PAPER = "Is Transformer a Stochastic Parrot? A Case Study in Simple Arithmetic Task"
_MOST_ROWS = 20
# Of the smallest usual type, in a float that leaves room for its caption.
_LINES = 66
_HEADINGS = {"n": "N", "u": "map, across", "v": "map, up"}
# Letters of the smallest usual type that fit across one column of a two-column page.
_LETTERS_ACROSS = 56


def _value_column(table: pd.DataFrame) -> str | None:
    return next((name for name in ("value", "effect", "weight", "attention", "activation") if name in table), None)


def _short(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return the table as text that fits one column, and what it shows if that is not all of it."""
    rows = table.reset_index(drop=True)
    value = _value_column(table)
    notes = []
    is_summary = "low" in table and "exact" not in table
    if value and not is_summary and len(rows) > _MOST_ROWS:
        sizes = pd.to_numeric(rows[value], errors="coerce").abs().fillna(0)
        rows = rows.loc[sizes.nlargest(_MOST_ROWS).index.sort_values()]
        notes.append(f"the {_MOST_ROWS} largest of {len(table):,} rows")
    texts = _as_texts(rows[:_LINES])
    count = max(2, int((_letters(texts)[0].cumsum() <= _LETTERS_ACROSS).sum()))
    if count < len(texts.columns):
        notes.append(f"the first {count} of {len(texts.columns)} columns")
    return texts.iloc[:, :count], notes


def _as_texts(table: pd.DataFrame) -> pd.DataFrame:
    """Each interval stands beside its value."""
    value = _value_column(table)
    texts = table.astype(object).map(_as_text)
    if value and {"low", "high"} <= set(table):
        has_ends = np.isfinite(pd.to_numeric(table["low"], errors="coerce").to_numpy(float))
        texts[value] = texts[value] + np.where(has_ends, " [" + texts["low"] + ", " + texts["high"] + "]", "")
        texts = texts.drop(columns=["low", "high"]).rename(columns={"value": "estimate [95% interval]"})
    return texts.rename(columns=lambda name: _HEADINGS.get(name, str(name).replace("_", " ")))


def _as_text(cell: object) -> str:
    if isinstance(cell, str):
        # LaTeX drops the spaces at a cell's ends, which tell one token from another.
        return re.sub(r"^ +| +\Z", lambda spaces: "\N{OPEN BOX}" * len(spaces[0]), cell)
    if isinstance(cell, np.ndarray):
        return str(cell.tolist())
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    if isinstance(cell, bool | np.bool_):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return f"{cell:z.0f}" if cell.is_integer() or abs(cell) >= 100 else f"{round(cell, 4):z.3g}"
    return str(cell)


def _letters(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each column, the room that its longest word needs, and the room that its cells would like."""
    columns = [[str(name), *column] for name, column in table.items()]
    needs = np.array([2 + max(len(word) for cell in cells for word in cell.split() or [""]) for cells in columns])
    return needs, np.array([min(90, max(map(len, cells[1:] or [""]))) + 2 for cells in columns]).clip(needs)


def tabular(table: pd.DataFrame, short: bool = False) -> str:
    """Return a table in LaTeX. It fills the line, and needs only booktabs.

    A tabular cannot break, so a long table becomes several. A `short` one fits a float in one column instead, and says
    in its last row what it leaves out.
    """
    texts, notes = _short(table) if short else (_as_texts(table), [])
    needs, likes = _letters(texts)
    widths = needs + (likes - needs) * min(1, max(0, _LETTERS_ACROSS - needs.sum()) / max(1, (likes - needs).sum()))
    shares = 0.995 * widths / widths.sum()
    columns = "".join(rf"p{{\dimexpr {share:.3f}\linewidth-2\tabcolsep}}" for share in shares)
    letters = (shares * max(_LETTERS_ACROSS, needs.sum()) - 2).clip(1).astype(int)
    pages: list[list[str]] = [[]]
    used = 0
    for cells in texts.itertuples(index=False):
        lines = max(1, *(len(wrap(cell, room)) for cell, room in zip(cells, letters, strict=True)))
        if pages[-1] and used + lines > _LINES:
            pages.append([])
            used = 0
        pages[-1].append(_row(cells))
        used += lines
    if short and len(pages[0]) < len(table) and (len(pages) > 1 or len(texts) == _LINES):
        pages = pages[:1]
        notes.append(f"only the first {len(pages[0])} rows")
    if notes:
        note = f"This shows {' and '.join(notes)}."
        pages[0] += [r"\midrule", rf"\multicolumn{{{len(widths)}}}{{p{{0.9\linewidth}}}}{{{note}}} \\"]
    opening = rf"\noindent{{\scriptsize\setlength{{\tabcolsep}}{{2pt}}\begin{{tabular}}{{{columns}}}"
    head = [opening, r"\toprule", _row(texts.columns), r"\midrule"]
    return "\n".join("\n".join([*head, *rows, r"\bottomrule", r"\end{tabular}}", ""]) for rows in pages)


def _row(cells: Iterable[str]) -> str:
    return " & ".join(rf"\raggedright {escaped(cell)}" for cell in cells) + r" \tabularnewline"


def floating(figure: Figure, wide_chart: bool) -> str:
    """Return the chart, or the table of a figure that has none, with its caption and a label."""
    if figure.chart is None:
        kind = "table"
        body = tabular(figure.table, short=True)
    else:
        kind = "figure*" if wide_chart else "figure"
        body = rf"\includegraphics[width=\linewidth,height=0.7\textheight,keepaspectratio]{{{figure.name}.pdf}}"
    # A paper has nothing to click, and is not itself the paper that a caption speaks of.
    caption = escaped(
        re.sub(
            r"(?:Click a|Point at an|Choose a test sum)\b[^.]*\. ?", "", f"{figure.title.rstrip('?')}. {figure.caption}"
        )
    )
    caption = re.sub(r"\b([Tt])he paper\b", r"\1he paper~\\cite{stochastic-parrot}", caption)
    label = rf"\caption{{{caption}}}\label{{carrylens:{figure.name}}}"
    return "\n".join([rf"\begin{{{kind}}}[tp]", r"\centering", body, label, rf"\end{{{kind}}}", ""])


def references() -> str:
    return f"""@misc{{carrylens,
  author = {{{{The carrylens authors}}}},
  title = {{carrylens: find, test and repair the attention heads that carry digits}},
  note = {{Software, version {version("carrylens")}}},
  year = {{2026}},
}}

@unpublished{{stochastic-parrot,
  author = {{{{Anonymous authors}}}},
  title = {{{{{PAPER}}}}},
  note = {{Paper under double-blind review}},
}}
"""
