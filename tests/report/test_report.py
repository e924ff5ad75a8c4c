import io
import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import tiny
import vl_convert
from playwright.sync_api import expect, sync_playwright
from scipy import stats
from studies import SMALL

import carrylens
from carrylens.addition.experiments.stepping import a_sum_by_steps
from carrylens.report.drawing import Figure
from carrylens.report.export import all_files, export, figure_files
from carrylens.report.graph import circuit_figure, strongest_path
from carrylens.report.latex import tabular
from carrylens.report.page import labels, page_of
from carrylens.report.write_up import WriteUp
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import SpellingFacts

HOSTILE = "</script><script>window.hacked=1</script><img src=x>"
STORED = Path(__file__).parents[1] / "stored"
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll('.chart text')].map(
    (text) => parseFloat(getComputedStyle(text).fontSize)
        * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""


def test_each_chart_has_the_same_marks_on_the_page_as_in_its_export(visit, whole_study):
    study = whole_study
    page = visit(study.report)
    assert page.locator("#figure-behaviour line[stroke-dasharray]").count()
    for figure in (each for each in study._said.figures if each.chart is not None):
        exported = ElementTree.fromstring(vl_convert.vegalite_to_svg(figure.spec))
        marks = [group for group in exported.iter() if "role-mark" in group.get("class", "")]
        assert page.locator(f"#figure-{figure.name} .role-mark > *").count() == sum(map(len, marks)), figure.name
    finding = page.locator(".finding", has_text="These heads held up on fresh pairs")
    assert finding.get_by_role("link").get_attribute("href") == "#figure-confirmation"


def program(name):
    if (found := shutil.which(name)) is None:
        assert not os.environ.get("CI"), f"CI must install {name}"
        pytest.skip(f"{name} is not installed")
    return found


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def visit(browser):
    """Open a page in Chromium, and fail afterwards on any console message or request for another file."""
    faults, pages = [], []

    def open_page(path, width=1280, **options):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 900}, **options))
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url != path.as_uri() and faults.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_function("!document.querySelector('.chart:not(.drawn)')", timeout=120_000)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert set(faults) == set()


@pytest.fixture(scope="module")
def hostile(whole_study, tmp_path_factory):
    """A study with a hostile name, prompt and tokens, more layers, and no probes."""
    folder = RunFolder(shutil.copytree(whole_study.folder, tmp_path_factory.mktemp("runs") / "hostile"))
    tables = {name: table for name, table in whole_study.tables.items() if name != "states"}
    tables["pattern"] = tables["pattern"].assign(key_token=HOSTILE)
    tables["edges"] = tables["edges"].assign(prompt=json.dumps([HOSTILE[:12] + "']"] * 7))
    model, spelling = replace(folder.manifest.model, name=HOSTILE, layers=4), SpellingFacts(HOSTILE, [HOSTILE])
    folder.finish(tables, model=model, example_prompt=HOSTILE, spelling=spelling, left_out=[HOSTILE])
    return folder.path


@pytest.fixture(scope="module")
def pages(whole_study, whole_tuning, hostile, tmp_path_factory):
    both = carrylens.write_report([whole_study.folder, hostile], out=tmp_path_factory.mktemp("pages") / "both.html")
    return {"study": whole_study.report, "tuning": whole_tuning.report, "comparison": both}


@pytest.mark.parametrize(("kind", "width"), [("study", 820), ("study", 390), ("tuning", 390), ("comparison", 1280)])
def test_any_page_fits_links_and_downloads(kind, width, pages, visit):
    page = visit(pages[kind], width, has_touch=width == 390, color_scheme="dark" if kind == "tuning" else "light")
    claim = page.locator(".claim:has(a)").last
    claim.locator("summary").click()
    claim.get_by_role("link").click()
    expect(page.locator("figure:target")).to_be_in_viewport()
    expect(page.locator("nav")).to_be_in_viewport()
    page.go_back()
    expect(claim).to_be_in_viewport()
    assert page.locator(".check svg circle").count() > 1

    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(SMALLEST_TEXT) >= 10
    assert (
        page.evaluate("[...document.links].filter((link) => !document.getElementById(link.hash.slice(1))).length") == 0
    )
    assert page.locator(".chart:not(:has(.role-mark *))").count() == 0
    hiding = "(boxes) => boxes.filter((box) => box.scrollWidth > box.clientWidth + 1).map((box) => box.parentNode.id)"
    for anchor in page.eval_on_selector_all(".scroll", hiding):
        # The hostile study's tokens are each as long as a line.
        assert anchor.endswith(("figure-circuit", "pattern-2")) or page.locator(f"#{anchor} table").count()
        expect(page.locator(f"#{anchor} .more")).to_be_visible()
    assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
        kind != "tuning"
    )

    figure = page.locator("figure:has(.mark-symbol.role-mark):not(#figure-stepping)").first
    dot = figure.locator(".mark-symbol.role-mark path").first
    dot.tap(force=True) if width == 390 else dot.click(force=True)
    expect(figure.locator("output")).to_contain_text(re.compile(r"\[.*\]; N: [0-9]+"))
    for ending, start in (("svg", b"<svg"), ("png", b"\x89PNG"), ("csv", b",value,low,high,n")):
        figure.locator(f"[data-save={ending}]").focus()
        with page.expect_download() as saved:
            page.keyboard.press("Enter")
        assert saved.value.suggested_filename == f"{figure.get_attribute('data-name')}.{ending}"
        assert start in saved.value.path().read_bytes()[:80]
    if kind == "comparison":
        assert "as a share of the model's depth" in page.locator("#figure-together-heads").inner_text()
        assert HOSTILE in page.locator("#run").inner_text()
        assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)


def test_a_study_opens_with_its_answer_and_a_head_can_be_explored(whole_study, visit):
    page, rows = visit(whole_study.report), whole_study.tables["effects"].query("depth == 1 and op == '+'")
    assert page.locator(".answer").inner_text().replace("\xa0", " ") == whole_study.answer
    expect(page.locator("#figure-stepping")).to_be_in_viewport()
    abstract = page.locator("header")
    assert abstract.bounding_box()["height"] < 2 * 900 and page.evaluate("document.body.scrollHeight") < 14 * 900
    assert f"Head {whole_study.top_heads[1][0]} does most" in abstract.inner_text()
    assert (abstract.locator(".result:has(a)").count(), abstract.locator(".doubt:has(a)").count()) == (3, 1)
    assert abstract.inner_text().count("A head is named by its layer") == 1
    page.evaluate("document.querySelector('#figure-maps').closest('details').open = true")
    assert page.locator(".chart").count() == len(whole_study.charts) > 25
    layer, head = rows.groupby(["layer", "head"])["effect"].mean().nlargest(2).index[1]
    maps, detail = page.locator("#figure-maps"), page.locator("#figure-maps-detail")
    before = detail.locator("svg").text_content()
    for side, own in (("x or y", rows), ("y", rows.query("side == 'y'"))):
        maps.locator(f"input[value='{side}']").check()
        maps.locator(f"path[aria-label*='part: L{layer}H{head}; side: {side}; depth: 1;']").click(force=True)
        effect = carrylens.Estimate.mean(own.query(f"layer == {layer} and head == {head}")["effect"])
        expect(maps.locator("output")).to_contain_text(f"effect: {effect.points()}; N: {effect.n}")
    expect(detail.locator("select")).to_have_value(f"L{layer}H{head} at depth 1")
    assert before != detail.locator("svg").text_content()
    with page.expect_download() as saved:
        detail.get_by_role("button", name="as SVG").click()
    assert f"adder: One head at a time; Head L{layer}H{head} at depth 1" in saved.value.path().read_text()
    with page.expect_download() as saved:
        maps.get_by_role("button", name="as CSV").click()
    downloaded = (
        pd.read_csv(saved.value.path()).query("depth == 1 and side == 'x or y'").set_index(["layer", "head"])["value"]
    )
    assert set(pd.read_csv(saved.value.path())["of_model"]) == {"adder"}
    assert downloaded.to_dict() == pytest.approx(rows.groupby(["layer", "head"])["effect"].mean().to_dict())


def test_every_link_of_a_claim_or_a_finding_leads_to_its_figure(whole_study, visit):
    page, report = visit(whole_study.report), whole_study._said
    page.evaluate("dispatchEvent(new Event('beforeprint'))")

    def shown_at(link):
        link.click()
        expect(figure := page.locator("figure:target")).to_be_in_viewport()
        rows = page.evaluate("(id) => stored(document.getElementById(id), 'csv')", figure.get_attribute("id"))
        return pd.read_csv(io.StringIO(rows)).filter(["value", "effect"]).to_numpy().ravel()

    followed = 0
    for verdict in (each for each in report.verdicts if each.checks):
        claim = page.locator(f"#claim-{verdict.name}")
        assert [each.reading for each in verdict.checks] == [
            text.strip() for text in claim.locator(".check").all_inner_texts()
        ]
        assert all(check.reading in words for check, words in zip(verdict.checks, verdict.evidence, strict=True))
        for link in claim.locator("a").all():
            assert pytest.approx(verdict.checks[0].value) in list(shown_at(link))
            followed += 1
    for finding in (each for own in report.write_ups.values() for each in own.findings if each.estimate):
        for link in page.locator(".finding", has_text=finding.sentence).locator("a").all():
            assert pytest.approx(finding.estimate.value) in list(shown_at(link))
            followed += 1
    assert followed > 10
    titles = page.locator("#claims h3").all_inner_texts()
    assert len(titles) == 2 and "Stochastic Parrot" in titles[0]


def test_a_sum_can_be_stepped_through_by_keyboard_and_prints_its_step(whole_study, visit):
    figure = visit(whole_study.report, 390).locator("#figure-stepping")
    steps = next(each for each in whole_study._said.figures if each.name == "stepping").table
    chosen = steps[steps["sum"] == figure.locator("select").input_value()].set_index("digit")
    figure.locator("input[type=range]").focus()
    for digit, key in ((1, "Home"), (2, "ArrowRight")):
        figure.page.keyboard.press(key)
        expect(figure.locator("svg")).to_contain_text(f"Digit {digit}: the model writes {chosen['wrote'][digit]}")
    figure.page.emulate_media(media="print")
    expect(figure.locator("select")).to_be_visible()
    assert figure.locator(".mark-symbol.role-mark path").count()


CROSSINGS = """(figure) => {
    const boxes = [...figure.querySelectorAll('.mark-rect.role-mark path')].map((box) => box.getBoundingClientRect());
    const isInside = ({x, y}, box) => x > box.left + 2 && x < box.right - 2 && y > box.top + 2 && y < box.bottom - 2;
    const edges = [...figure.querySelectorAll('.mark-line.role-mark path')];
    const points = edges.flatMap((edge) => Array.from({length: 200}, (_, at) =>
        edge.getPointAtLength(edge.getTotalLength() * at / 199).matrixTransform(edge.getScreenCTM())));
    return [edges.length, boxes.length, points.filter((point) => boxes.some((box) => isInside(point, box))).length];
}"""


@pytest.mark.parametrize("width", [1280, 390])
def test_no_edge_of_a_dense_circuit_crosses_a_box(width, visit, whole_study, tmp_path):
    parts = ["embed", *(f"L{layer}H{head}" for layer in range(5) for head in range(2)), "logits"]
    edges = [(one, other) for at, one in enumerate(parts) for other in parts[at + 1 :] if one[:2] != other[:2]][::2]
    table = pd.DataFrame(edges, columns=["sender", "receiver"]).assign(effect=1.0, tokens="-1")
    figure = circuit_figure(table.assign(exact=True, helps=True, in_circuit=True), [], "probability", len(edges) + 3)
    assert f"Of the circuit's {len(edges) + 3} edges, {len(edges)} lie on a path" in figure.caption
    report = replace(whole_study._said, write_ups={"circuit": WriteUp("Circuit", [], [], {}, lambda: [figure])})
    (tmp_path / "page.html").write_text(page_of([report]))
    drawn = visit(tmp_path / "page.html", width).locator("#figure-circuit")
    assert drawn.evaluate(CROSSINGS) == [min(30, len(edges)), len(parts), 0]


def test_the_strongest_path_is_that_whose_weakest_edge_is_the_largest():
    edges = [("embed", "L0H0.v", 9), ("L0H0", "logits", 1), ("L0H0", "L1H1.q", 3), ("L1H1", "logits", 4)]
    table = pd.DataFrame(edges, columns=["sender", "receiver", "effect"]).assign(helps=True, in_circuit=True)
    assert strongest_path(table) == ["embed", "L0H0", "L1H1", "logits"]
    assert strongest_path(table.assign(helps=table["effect"] != 3)) == ["embed", "L0H0", "logits"]


def test_compared_runs_are_named_by_what_differs(whole_study):
    report = whole_study._said
    reseeded = replace(report, manifest=replace(report.manifest, study=replace(report.manifest.study, seed=7)))
    assert labels([report, reseeded]) == ["adder, seed 0", "adder, seed 7"]
    assert labels([report, replace(report, folder=Path("copy"))]) == ["adder, in whole", "adder, in copy"]


def test_the_staircase_s_shares_add_up_and_keep_its_score(whole_study):
    table = next(each for each in whole_study._said.figures if each.name == "staircase").table
    assert table.groupby("head")["value"].sum().to_numpy() == pytest.approx(1)
    rows = whole_study.tables["staircase"].query("op == '+' and offset == 1")
    for row in table.query("columns_to_the_right == 1").itertuples():
        assert row.value == pytest.approx(rows[rows["head"] == row.head]["share"].mean())


def test_the_methods_cite_only_the_intervals_that_a_run_made(small_study):
    assert "Fieller" in carrylens.open_study(small_study[0])._said.methods
    methods = carrylens.open_study(STORED / "circuit-3")._said.methods
    assert "Fieller" in methods and not re.search("Wilson|Agresti|Newcombe", methods)


def test_each_exported_table_compiles_alone_in_a_float_in_one_column(whole_study, tmp_path):
    report = whole_study._said
    bare = replace(report, write_ups={name: replace(each, draw=list) for name, each in report.write_ups.items()})
    tables = [all_files(bare)["verdicts.tex"], *(tabular(each.table, short=True) for each in report.figures)]
    floats = "".join(rf"\begin{{table}}{table}\caption{{A table}}\end{{table}}\clearpage " for table in tables)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage[textwidth=172mm,textheight=230mm,columnsep=4mm]{geometry}"
        rf"\usepackage{{booktabs}}\begin{{document}}{floats}\end{{document}}"
    )
    done = subprocess.run(
        [program("pdflatex"), "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, check=True
    )
    assert not re.findall(b"Overfull.*|.*too large.*", done.stdout)


@pytest.mark.parametrize("stored", ["run-1-with-units", "tuning-1"])
def test_folders_of_format_1_get_the_new_page(stored, tmp_path, visit):
    page = visit(carrylens.write_report(STORED / stored, out=tmp_path / "page.html"))
    assert page.locator("figure").count() > 1
    assert page.locator(".answer").inner_text().replace("\xa0", " ") == carrylens.open_study(STORED / stored).answer


def test_the_page_s_command_is_the_run_s(small_study, whole_tuning, cli, tmp_path):
    for folder in (small_study[0], whole_tuning.folder):
        copy, study = shutil.copytree(folder, tmp_path / folder.name), carrylens.open_study(folder)
        arguments = [copy if word == "again" else word for word in shlex.split(study._said.commands[-1])[1:]]
        assert cli(*arguments, "--json")["findings"] == study.findings
        assert carrylens.open_study(copy).manifest["seconds"] == study.manifest["seconds"]


def test_an_export_compiles_in_one_and_two_columns_with_nothing_over_the_margin(small_study, tmp_path, cli):
    cli("report", small_study[0], "--out", tmp_path / "page.html", "--export", tmp_path, "--column-width", 80)
    for name in carrylens.open_study(small_study[0]).charts:
        starts = [(tmp_path / f"{name}.{ending}").read_bytes()[:4] for ending in ("svg", "png", "pdf")]
        assert starts == [b"<svg", b"\x89PNG", b"%PDF"]
        assert not re.search(r"True|False|\de-\d|raggedright value", (tmp_path / f"{name}.tex").read_text())
    rows = len(pd.read_csv(tmp_path / "confirmation.csv"))
    assert (tmp_path / "confirmation.tex").read_text().count("tabularnewline") == rows + 1
    assert r"paper~\cite{stochastic-parrot}" in (tmp_path / "figures.tex").read_text()
    assert float(re.search(r'width="([0-9]+)', (tmp_path / "behaviour.svg").read_text())[1]) < 400
    assert "on 12 finding pairs" in (tmp_path / "methods.tex").read_text()
    for columns in ("onecolumn", "twocolumn"):
        (tmp_path / "paper.tex").write_text(
            rf"\documentclass[{columns}]{{article}}\usepackage[margin=25mm]{{geometry}}\usepackage{{booktabs,graphicx}}"
            r"\extrafloats{50}\begin{document}\sloppy\input{methods}\input{figures}\clearpage\input{confirmation}\par"
            r"\input{maps}\par\input{ablation}\bibliographystyle{plain}\bibliography{references}\end{document}"
        )
        command = [program("pdflatex"), "-halt-on-error", "paper"]
        assert not re.search(
            b"Overfull|too large", subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
        )
    subprocess.run(["bibtex", "paper"], cwd=tmp_path, capture_output=True, check=True)
    assert "Anonymous authors" in (tmp_path / "paper.bbl").read_text()


def test_the_terminal_leads_with_the_answer_and_shows_what_is_no_number(small_study, adder, tmp_path, cli):
    assert cli("study", adder, "--out", small_study[0], *SMALL).startswith(small_study[1]["answer"][:60])
    shown = cli(
        "explain", "44+28", adder, "--template", "{x}{op}{y}=", "--heads", "L1H0", "--save", tmp_path / "sum.svg"
    )
    assert re.search(r"Where L1H0 looks.*\n +4.* 4.*\n +\+ +2.* 8.*\n +7 +2", shown)
    assert "L1H0" in (tmp_path / "sum.svg").read_text()
    (tmp_path / "sums.txt").write_text("1+2")
    assert re.match(
        r"1 \+ 2 = ['\"].+  \(no number",
        cli("solve", tiny.save(tiny.model(), tmp_path / "model"), "--problems", tmp_path / "sums.txt"),
    )


def test_text_stays_text_in_csv_and_latex(tmp_path):
    figure = Figure("it", "", "", pd.DataFrame({"a_b": ["=1+1", "+", "-12", r"\input{x} 5%"]}))
    for name in ("it.csv", "it.tex"):
        export(figure, tmp_path / name)
    assert (tmp_path / "it.csv").read_text().splitlines()[1:4] == ["'=1+1", "+", "-12"]
    assert r"\textbackslash{}input\{x\} 5\%" in (tmp_path / "it.tex").read_text()


def test_a_saved_table_is_whole_and_a_short_one_says_what_it_leaves_out(tmp_path):
    figure = Figure("it", "", "", pd.DataFrame({"name": [f"row{at}" for at in range(50)], "value": range(50)}))
    export(figure, tmp_path / "whole.tex")
    whole, short = (tmp_path / "whole.tex").read_text(), figure_files(figure)["it.tex"]
    assert re.findall(r"row(\d+)", whole) == list(map(str, range(50)))
    assert re.findall(r"row(\d+)", short) == list(map(str, range(30, 50)))
    assert "the 20 largest of 50 rows" in short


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


@pytest.mark.parametrize(("x", "y", "shown"), [(821094, 138972, ["821", "094"]), (80, 19, ["8", "0"])])
def test_a_sum_that_is_stepped_through_keeps_its_tokens_leading_zeros(x, y, shown):
    sum_ = {"x": str(x), "y": str(y), "width": 2, "digit": [1, 2], "x_digit": list(map(int, shown))}
    rows = pd.DataFrame(sum_).assign(y_digit=1, target=6, wrote="6", right=True, cause="", condition="nothing")
    looks = rows[["x", "y", "digit"]].assign(looks_at=0, side="x", role="column", weight=1.0)
    drawn = a_sum_by_steps(rows, looks).spec["datasets"].values()
    assert [cell["value"] for cells in drawn for cell in cells if "value" in cell and cell["line"] == "x"] == shown
