import json
import os
import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import stats

import carrylens
from carrylens.report.drawing import Figure
from carrylens.report.export import export

HOSTILE = "</script><script>window.hacked=1</script><img src=x>"


@pytest.fixture
def visit():
    """Open a page in Chromium, and fail afterwards on any console error or request for another file."""
    if (chromium := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("Chromium is not installed")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def open_page(path, width=1280):
            page = browser.new_page(viewport={"width": width, "height": 900})
            page.on("console", lambda message: message.type == "error" and faults.append(message.text))
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
            page.goto(path.as_uri())
            page.wait_for_function("!document.querySelector('.chart:not(.drawn)')", timeout=120_000)
            return page

        yield open_page
        browser.close()
    assert faults == []


def test_every_chart_draws_and_the_controls_work(whole_study, visit):
    page = visit(whole_study.report)
    assert page.locator(".chart").count() == len(whole_study.charts) > 20
    for name in whole_study.charts:
        assert page.locator(f"[data-name='{name}'] .role-mark path").count() > 0, name
    for name, use in (
        ("maps", lambda figure: figure.locator("input[value=y_side]").check()),
        ("tsne", lambda figure: figure.locator("input[value=answer_digit]").check()),
        (
            "tsne",
            lambda figure: (slider := figure.locator("input[type=range]")).fill(str(1 - int(slider.input_value()))),
        ),
    ):
        figure = page.locator(f"[data-name='{name}']")
        before = figure.locator("svg.marks").inner_html()
        use(figure)
        page.wait_for_function(
            "([svg, before]) => svg.innerHTML != before", arg=[figure.locator("svg.marks").element_handle(), before]
        )
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_two_runs_stand_side_by_side_and_names_stay_text(whole_study, tmp_path, visit, cli):
    other = shutil.copytree(whole_study.folder, tmp_path / "other")
    manifest = whole_study.manifest
    manifest |= {"model": manifest["model"] | {"name": HOSTILE}, "example_prompt": HOSTILE}
    (other / "manifest.json").write_text(
        json.dumps(manifest | {"tables": [t for t in manifest["tables"] if t != "states"]})
    )
    pattern = other / "tables" / "pattern.parquet"
    pd.read_parquet(pattern).assign(key_token=HOSTILE).to_parquet(pattern)
    cli("report", whole_study.folder, other, "--out", tmp_path / "both.html")
    page = visit(tmp_path / "both.html", 1800)
    left, right = (figure.bounding_box() for figure in page.locator("[data-name='maps']").all())
    assert (left["y"], left["x"] < right["x"]) == (right["y"], True)
    assert page.get_by_text("Not in this run.").count() == 2
    assert HOSTILE in page.locator("#run").inner_text()
    assert page.evaluate("window.hacked") is None


def test_tunings_draw_alone_and_together(whole_tuning, tmp_path, visit, cli):
    page = visit(whole_tuning.report)
    assert {"training", "generalisation", "maps", "circuit-pattern", "circuit-ablation", "history", "prose"} <= set(
        whole_tuning.charts
    )
    for name in whole_tuning.charts:
        assert page.locator(f"[data-name='{name}'] .role-mark path").count() > 0, name
    other, manifest = shutil.copytree(whole_tuning.folder, tmp_path / "other"), whole_tuning.manifest
    (other / "manifest.json").write_text(json.dumps(manifest | {"training": manifest["training"] | {"seed": 7}}))
    cli("report", whole_tuning.folder, other, "--out", tmp_path / "both.html")
    legend = (
        visit(tmp_path / "both.html", 1800).locator("[data-name='together'] .role-legend-label").all_text_contents()
    )
    assert [label[-15:] for label in legend] == ["depth 1, seed 0", "depth 1, seed 7"]


def test_every_chart_and_table_exports(whole_study, tmp_path, cli):
    cli("report", whole_study.folder, "--out", tmp_path / "page.html", "--export", tmp_path)
    for name in whole_study.charts:
        starts = [(tmp_path / f"{name}.{ending}").read_bytes()[:4] for ending in ("svg", "png", "pdf")]
        assert starts == [b"<svg", b"\x89PNG", b"%PDF"]
    for name in (*whole_study.charts, "verdicts", "ladder", "ablation-table"):
        assert (tmp_path / f"{name}.tex").read_text().count(r"\\") == len(pd.read_csv(tmp_path / f"{name}.csv")) + 1


def test_text_stays_text_in_csv_and_latex(tmp_path):
    figure = Figure("it", "", "", pd.DataFrame({"a_b": ["=1+1", "+", "-12", r"\input{x} 5%"]}))
    for name in ("it.csv", "it.tex"):
        export(figure, tmp_path / name)
    assert (tmp_path / "it.csv").read_text().splitlines()[1:4] == ["'=1+1", "+", "-12"]
    assert r"\textbackslash input\{x\} 5\%" in (tmp_path / "it.tex").read_text()
    assert r"a\_b" in (tmp_path / "it.tex").read_text()


def test_results_draw_themselves(adder, tmp_path):
    options = {"prompting": carrylens.Prompting(template="{x}{op}{y}=")}
    results = [
        carrylens.trace(adder, count=4, site="mlp", **options),
        carrylens.behaviour(adder, depths=[1, 2], count=4, **options),
        carrylens.ablate(adder, "L1H0 L0H1", count=4, **options),
        carrylens.attention(adder, ["L1H0"], count=4, **options),
        carrylens.solve(adder, ["44+28"], **options),
    ]
    for result in results:
        assert "<svg" in result._repr_html_()
        assert result.chart.to_dict()["$schema"]
    # The intervals of the map, worked out again from its rows.
    for row in results[0].summary.itertuples():
        effects = results[0].frame.query(f"layer == {row.layer}")["effect"]
        assert (row.low, row.high) == pytest.approx(tuple(stats.ttest_1samp(effects, 0).confidence_interval()))
    results[0].save(tmp_path / "map.csv")
    assert len(pd.read_csv(tmp_path / "map.csv")) == 2
