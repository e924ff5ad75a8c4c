import json
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved import read

from carrylens import CarrylensError, Problem, read_problems
from carrylens.addition.arithmetic.reader import read_pairs
from carrylens.tasks.files import entries

LONG = 12345678901234567890123
CLEAN = [Problem(1200, 34), Problem(LONG, 5)]


@pytest.mark.parametrize(
    "content",
    [
        f"1200+34\n{LONG}+5",
        f"\ufeff 1200 + 34 = 1234 \r\n\r\n{LONG} + 5 =\r\n",
        f"1200+34\n{LONG}+5".encode("utf-16"),
        f"Café sums\nx;y;note\n1200;34;é\n{LONG};5;\n".encode("cp1252"),
        f"What is 1,200 plus 34?\nQ: What is {LONG:,} plus 5? A: {LONG + 5}",
        f"1,200+34\n{LONG:,}+5",
        f"\uff11\uff12\uff10\uff10\uff0b\uff13\uff14\uff1d\n${LONG}+5={LONG + 5}$",
        f"x,y\n1200,34\n{LONG},5",
        f"1200,34\n,\n{LONG},5",
        f"1200,34,1234\n{LONG},5,{LONG + 5}",
        f"1200\t+\t34\n{LONG}\t+\t5",
        f'sep=;\nMy sums;;\n\nid; B ;A\n1;34,0;"1 200"\n2;5;\'{LONG}',
        f'Y,Op,X\n34.0,+,"1,200"\n5,plus,{LONG}',
        f"id\tQuestion\n1\t1200+34\n2\t{LONG}+5",
        f"problem\n1200+34\n{LONG}+5",
        f"1200+34,1234\n{LONG}+5,{LONG + 5}",
        f"[[1200, 34], [{LONG}, 5]]",
        f"[1200, 34]\n[{LONG}, 5]",
        f"// exported 2023-12-08\n[1200, 34]\n[{LONG}, 5]",
        f"```json\n[[1200, 34], [{LONG}, 5]]\n```\n",
        f'{{"x": 1200.0, "y": "34"}}\n\n{{"a": {LONG}, "b": 5}}',
        json.dumps({"keywords": ["a", "b", "c"], "examples": [{"input": "1200+34="}, {"input": f"{LONG} plus 5"}]}),
        json.dumps(["1200+34", f"{LONG}+5"], indent=1),
    ],
)
@pytest.mark.parametrize("name", ["problems.txt", "problems.csv"])
def test_every_spelling_gives_the_clean_result(content, name):
    reading = read(content, name)
    assert (reading.items, reading.skipped, reading.warnings) == (CLEAN, [], [])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("0.6+4", "decimal"),
        (".6+4", "decimal"),
        ("6+1.234", "decimal"),
        ("1,23+4", "decimal"),
        ("-6+4", "negative"),
        ("6+(-4)", "negative"),
        ("6--4", "negative"),
        ("1+2+3", "more than two"),
        ("6*4", "neither"),
        ("6 times 4", "neither"),
        ("1.23457E+19+4", "rounded"),
        ("12345678901234568.0+4", "float"),
        ("6+4²", "may change"),
        ("6+4!", "may change"),
        ("twice 6+4", "may change"),
        ("sqrt(6+4)", "may change"),
        ("356+247 603", "row number or an answer"),
        ("2 356+247", "row number or an answer"),
        ("100+200,301", "may be the answer"),
        ("12", "two numbers"),
        ("9" * 1001 + "+1", "1000 digits"),
    ],
)
def test_what_could_be_misread_is_skipped_with_its_line(line, reason):
    reading = read(f"1+2\n\n{line}\n7\u22129\n")
    assert reading.items == [Problem(1, 2), Problem(7, 9, "-")]
    ((number, why),) = reading.skipped
    assert number == 3
    assert reason in why


def test_cells_that_could_be_misread_are_skipped():
    reading = read("x,y\n1,2\n1,200,34\n1.2E+19,4\n5,\n(5),3\n", "problems.csv")
    assert (reading.items, [line for line, _ in reading.skipped]) == ([Problem(1, 2)], [3, 4, 5, 6])
    assert read("a,b,question\n9,4,What is 9 minus 4?").items == [Problem(9, 4, "-")]


def test_a_workbook_s_long_numbers_count_only_as_text(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Sums"], [], ["X", "Y"], [1200, 34.0], [str(LONG), 5], [LONG, 5]):
        book.active.append(row)
    book.save(tmp_path / "sums.xlsx")
    reading = read_problems(tmp_path / "sums.xlsx")
    assert reading.items == CLEAN
    assert [(line, "rounded" in reason) for line, reason in reading.skipped] == [(6, True)]


def test_stated_answers_are_checked_and_never_used():
    assert "line 2, where 12+35 is 47" in read("12+34=46\n12+35=48\n3-5=-2").warnings[0]
    assert "look reversed" in read("$12+34=64$\n$700+5=507$\n$1+1=2$").warnings[0]


def test_a_comma_before_the_answer_is_no_thousands_separator():
    assert read("60+40,100\n70+50,120").items == [Problem(60, 40), Problem(70, 50)]
    assert read("70+5,000\n60+40,200=").items == [Problem(70, 5000), Problem(60, 40200)]
    for table in (
        "id,problem\n1,356+247\n2,123+456",
        ",problem\n0,356+247\n1,123+456",
        "problem,output\n356+247,593\n123+456,579",
    ):
        assert read(table).items == [Problem(356, 247), Problem(123, 456)]
    with pytest.raises(CarrylensError, match="no problem that can be read"):
        read("1,356+247\n2,123+456")


def test_the_json_list_that_holds_problems_is_the_one_read():
    assert read('{"x": 1, "y": 2, "tags": [{"a": 5, "b": 6}]}').items == [Problem(1, 2)]
    assert read('{"problems": [{"x": 1, "y": 2}], "skipped": [{"line": 3}, {"line": 4}]}').items == [Problem(1, 2)]
    with pytest.raises(CarrylensError, match="'train' and 'test'"):
        read('{"train": ["1+2", "3+4"], "test": ["5+6"]}')


def test_pairs_share_the_reader():
    reading = read("Source;Base\n44 + 28;44 + 23\n44+28;45+23\n", using=read_pairs)
    assert [(str(pair.base), str(pair.source)) for pair in reading.items] == [("44+23", "44+28")]
    assert reading.skipped[0].line == 3
    assert len(read("44+23,44+28\n31+35,38+35", using=read_pairs).items) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("6*4", "on line 1"),
        (b"\x89PNG\x00\x00\x81", "neither text"),
        ("1+2".encode("utf-16-le"), "give its --encoding"),
        ('{"x": [11, 22, 33], "y": [44, 55]}', "'x' has 3, 'y' has 2"),
        ('{"p": [11, 22, 33], "q": [44, 55]}', "differ in length"),
        (b"PK\x03\x04 broken", "not a whole xlsx"),
        ('{"examples": [\n{"x": 1,', "not valid JSON"),
        ("[" * 100_000, "nested"),
        ('{"a":' * 40 + "1" + "}" * 40, "nested"),
        ("1+2\n" * 40, "more than 10 records"),
    ],
    ids=range(11),
)
def test_a_file_with_nothing_usable_is_refused(content, message, monkeypatch):
    monkeypatch.setattr(entries, "MAX_RECORDS", 10)
    with pytest.raises(CarrylensError, match=message):
        read(content)


FORMS = ["{} + {}", "{:,}+{:,}=", "What is {} plus {}?", "{},{}", "{:,};{:,}", '{{"x": {}, "y": {}}}', "[{}, {}]"]


@given(st.lists(st.tuples(st.integers(0, 10**60), st.integers(0, 10**60)), min_size=1), st.sampled_from(FORMS))
def test_any_operands_survive(operands, form):
    assert read("\n".join(form.format(x, y) for x, y in operands)).items == [Problem(x, y) for x, y in operands]


@given(st.one_of(st.binary(), st.text('0123456789+-=,;.\t\n"[]{}:xyE ').map(str.encode)))
def test_any_bytes_give_problems_or_a_clear_error(content):
    with suppress(CarrylensError):
        assert read(content).items


@pytest.mark.parametrize("content", ["x,y,sign\n50,12,-", '{"x": 50, "y": 12, "type": "Subtraction"}'])
def test_another_column_may_say_that_it_is_a_difference(content):
    assert read(content).items == [Problem(50, 12, "-")]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("a,b,difference\n50,12,38", "speaks of 'difference'"),
        ("x,y,task\n50,12,multiplication", "neither"),
        ('# differences\n{"x": 50, "y": 12}', "speaks of 'differences'"),
        ("x,y,z\n10,20,5", "third number"),
        ("base,source\n44+23,44+28", "trace --pairs"),
    ],
)
def test_operands_are_not_added_against_another_column_s_word(content, reason):
    with pytest.raises(CarrylensError, match=reason):
        read(content)
    assert read("x,y,z,kind,sum,difference\n50,12,62,OC1,62,38").items == [Problem(50, 12)]
