"""A user's text stays that text in LaTeX, CSV and charts."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from carrylens import Figure
from carrylens.report.export import as_csv, export
from carrylens.report.latex import tabular

ODD = ["Ġthe", "▁the", "x ≥ 3", "\x1b[32m", "\n", " a", "v2.0", "中文", "ą", "a--b", '"q"', "\\input{x}", "é"]


def test_cells_keep_their_text():
    text = tabular(pd.DataFrame({"=1+1": [*ODD, [1, "a"], np.array([2, 3]), 2.0, None]}))
    assert text.isascii() and not set(text) & {"\x1b"}
    for written in ("v2.0", r"\.{G}the", r"$\geq$", r"\textbackslash{}x1b", "U+4E2D", "1, 'a']", "2, 3]", " 2 "):
        assert written in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_any_character_compiles(tmp_path):
    marks = ["".join(map(chr, range(start, start + 8))) for start in range(0, 0x250, 8)]
    body = tabular(pd.DataFrame({"text": ODD + marks}))
    head = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "it.tex").write_text(rf"{head}{body}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "it.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-800:]


def test_a_header_is_no_formula():
    assert as_csv(pd.DataFrame({"=1+1": ["@a"], "n": [-1]})) == "'=1+1,n\n'@a,-1\n"


@pytest.mark.parametrize("name", ["n.digits", "a:b", "it's", 'a"b', "a[0]", "a\\b", "value", "n", "measure", "mean(x)"])
def test_a_column_of_any_name_is_drawn(name, tmp_path):
    rows = pd.DataFrame({name: ["first", "first", "second", "second"], f"{name}!": [1.0, 2, 5, 7]})
    figure = Figure.of_means("own", "Title", "Caption.", rows, by=name, column=f"{name}!")
    export(figure, tmp_path / "it.svg")
    export(figure, tmp_path / "it.pdf")
    drawn = (tmp_path / "it.svg").read_text()
    assert ">first<" in drawn and ">second<" in drawn and "undefined" not in drawn
    assert figure.table["value"].tolist() == [1.5, 6]


def test_a_control_character_is_drawn_and_ends_no_process(tmp_path):
    program = """
import sys, pandas, carrylens
from pathlib import Path
from carrylens.report.export import export
rows = pandas.DataFrame({"by\\x07": ["\\x1b[32m", "\\x00"] * 2, "score": [1.0, 2, 3, 4]})
figure = carrylens.Figure.of_means("own", "Title", "Caption.", rows, by="by\\x07", column="score")
for ending in ("svg", "png", "pdf"):
    export(figure, Path(sys.argv[1], "it." + ending))
figure.themed.save(Path(sys.argv[1], "own.png"))
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert "U+001B&gt;[32m" in (tmp_path / "it.svg").read_text()


@pytest.mark.parametrize("label", ["constructor", "toString", "valueOf", "__proto__"])
def test_a_label_that_javascript_has_a_use_for_is_drawn(label, tmp_path):
    rows = pd.DataFrame({"group": [label, "other"] * 2, "score": [1.0, 2, 3, 4]})
    export(Figure.of_means("own", "Title", "Caption.", rows, by="group", column="score"), tmp_path / "it.svg")
    assert f">{label}" in (tmp_path / "it.svg").read_text()
