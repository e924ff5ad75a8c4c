import os
from pathlib import Path

import planted
import pytest
import reference
import tiny

import carrylens

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"


@pytest.mark.filterwarnings("ignore")
def test_the_reference_is_what_the_code_gives(whole_study, whole_tuning, tmp_path):
    """If this fails, run `make reference`."""
    model, how = carrylens.open_model(planted.circuit(), tokenizer=tiny.tokenizer()), {"quiet": True}
    task = carrylens.run_study(
        model, task=planted.pairs(), by="side", out=tmp_path / "task", scope=carrylens.Scope(pairs=16), **how
    )
    adder = Path(__file__).parent / "adders" / "eight-digits"
    variable = carrylens.variable(
        adder, component="L2ATT", rank=1, steps=2, count=24, test_widths=[3], out=tmp_path / "variable", **how
    )
    example = PAGE.parents[1] / "examples" / "third_digit.py"
    in_heads = carrylens.variable(
        adder, hypothesis=example, within="heads", steps=2, count=48, out=tmp_path / "heads", **how
    )
    runs = [whole_study.tables, task.tables, in_heads.tables | variable.tables, whole_tuning.tables]
    page = reference.page(dict(zip(reference.RUNS, runs, strict=True)))
    if os.environ.get("WRITE_REFERENCE"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page


def test_every_claim_has_its_rule():
    assert [
        claim.name for own in reference.RUNS.values() for each in own for claim in each.claims if not claim.rule
    ] == []
