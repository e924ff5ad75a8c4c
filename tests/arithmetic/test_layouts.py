"""Problems as people really save them: each file is read back exactly, or refused."""

import gzip
import json
import random
import tracemalloc

import pandas as pd
import pytest
from saved import read

from carrylens import CarrylensError, Problem, read_problems
from carrylens.tasks.files import entries as content

SUMS, DIFFERENCE = [Problem(731, 246), Problem(508, 69)], Problem(731, 246, "-")
FRAME = pd.DataFrame([[731, 246], [508, 69]])
NAMED = FRAME.set_axis(["x", "y"], axis=1)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("a,symbol,b\n731,-,246\n508,+,69\n7,*,8", [DIFFERENCE, SUMS[1]]),
        ('{"x": 731, "y": 246, "type": "-"}\n{"x": 508, "y": 69, "type": "+"}', [DIFFERENCE, SUMS[1]]),
        ('{"instruction": "Subtract 246 from 731", "a": 731, "b": 246}', [DIFFERENCE]),
        (FRAME.to_csv(index=False), SUMS),
        (FRAME.to_csv(), SUMS),
        *((NAMED.to_json(orient=orient), SUMS) for orient in ("columns", "records", "index", "split", "table")),
        (json.dumps(NAMED.to_dict("list")), SUMS),
        pytest.param(NAMED.to_parquet(), SUMS, id="parquet"),
        pytest.param(gzip.compress(NAMED.to_json(orient="records", lines=True).encode()), SUMS, id="gzip"),
        (json.dumps({"messages": [{"role": "user", "content": "What is 731 + 246?"}]}), SUMS[:1]),
        (json.dumps([{"instruction": "Add the numbers.", "input": "731 + 246", "output": "977"}]), SUMS[:1]),
        ('{"input": {"a": 731, "b": 246}}', SUMS[:1]),
        ('{"x": "731+246", "y": "977"}', SUMS[:1]),
        ("What is the sum of 731 and 246?\nSubtract 246 from 731.", [SUMS[0], DIFFERENCE]),
        ("x,y\n7.31E+02,246", SUMS[:1]),
    ],
)
def test_a_layout_gives_the_problems_that_it_holds(saved, expected):
    assert read(saved).items == expected


@pytest.mark.parametrize("saved", ["a,b,diff\n731,246,485", "a,b,answer\n731,246,485\n508,69,439", "x,y,z\n731,246,5"])
def test_operands_that_may_not_be_added_need_their_operator(saved, tmp_path, cli):
    (tmp_path / "problems.csv").write_text(saved)
    assert "--op" in cli("problems", tmp_path / "problems.csv", status=2)
    assert cli("problems", tmp_path / "problems.csv", "--op", "-", "--json")["problems"][0]["answer"] == "485"


def test_columns_can_be_named_or_numbered(tmp_path):
    (tmp_path / "own.csv").write_text("year,stock,sold\n2024,731,246")
    for columns in (["stock", "sold"], [2, 3]):
        assert read_problems(tmp_path / "own.csv", op="-", columns=columns).items == [DIFFERENCE]


def test_separators_mean_the_same_in_a_file_and_in_code():
    assert read("12,000+13,000=").items == [Problem.parse("12,000+13,000=")] == [Problem(12000, 13000)]


def test_one_bad_byte_spoils_no_other_line_in_silence(tmp_path):
    saved = "731\u2212246\n508+69\n".encode() + b"1\xff+2\n"
    (tmp_path / "mixed.txt").write_bytes(saved)
    assert "--encoding" in read_problems(tmp_path / "mixed.txt").warnings[0]
    given = read_problems(tmp_path / "mixed.txt", encoding="utf-8")
    assert (given.items, [line for line, _ in given.skipped]) == ([DIFFERENCE, SUMS[1]], [3])


def written(problems, rng):
    """In a random layout. Whatever it is, it holds a sign of any subtraction."""
    x, y = rng.choice([("x", "y"), ("a", "b"), ("num1", "num2"), ("Left", "Right")])
    signs = rng.choice([{"+": "+", "-": "-"}, {"+": "plus", "-": "minus"}, {"+": "addition", "-": "subtraction"}])
    columns = {
        "operator": lambda p: {x: p.x, operator: signs[p.op], y: p.y},
        "answer": lambda p: {x: p.x, y: p.y, "answer": p.answer},
        "text": lambda p: {"question": f"What is {p.x:,} {p.op} {p.y:,}?"},
        "both": lambda p: {"prompt": f"{p.x} {p.op} {p.y} =", x: p.x, y: p.y},
    }[rng.choice(["operator", "answer", "text", "both"])]
    operator = rng.choice(["op", "sign", "type", "task", "Operation"])
    table = pd.DataFrame(map(columns, problems)).astype(str)
    table = table[rng.sample(list(table), table.shape[1])].assign(**rng.choice([{}, {"id": range(len(table))}]))
    saved = rng.choice(
        [
            lambda: table.to_csv(
                sep=rng.choice(",;\t"), index=rng.random() < 0.5, lineterminator=rng.choice(["\n", "\r\n"])
            ),
            lambda: table.to_json(orient=rng.choice(["columns", "records", "index", "split", "table"])),
            lambda: table.to_json(orient="records", lines=True),
            table.to_parquet,
        ]
    )()
    saved = saved.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])) if isinstance(saved, str) else saved
    return gzip.compress(saved) if rng.random() < 0.2 else saved


def test_any_layout_is_read_back_exactly_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(400):
        ops, top = rng.choice(["+", "-", "+-"]), 10 ** rng.choice([1, 3, 9, 30])
        problems = [
            Problem(rng.randrange(top), rng.randrange(1, top), rng.choice(ops)) for _ in range(rng.randint(1, 6))
        ]
        saved = written(problems, rng)
        try:
            reading = read(saved)
        except CarrylensError as error:
            refused += 1
            assert "--op" in str(error) and any(problem.op == "-" for problem in problems), saved
        else:
            assert (reading.items, reading.skipped) == (problems, []), saved
    assert 0 < refused < 100


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    monkeypatch.setattr(content, "MAX_BYTES", 2**20)
    with pytest.raises(CarrylensError, match="unpacks to more than 1 MiB"):
        read(gzip.compress(b"1+2\n" * 2**19))


def test_a_small_file_takes_little_memory():
    read("1+2")
    tracemalloc.start()
    try:
        read("1+2\n3+4\n5+6\n7+8")
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
