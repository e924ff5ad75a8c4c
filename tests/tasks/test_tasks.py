"""Columns by name, whole sentences, spans, groups, and the split."""

import json
import random
from functools import partial
from itertools import combinations, permutations
from pathlib import Path

import pytest
from saved import read

from carrylens import CarrylensError, read_task
from carrylens.tasks.task import make_up, split

OWN = {"good": "The dogs", "bad": "The dog", "yes": " are", "no": " is", "label": "7"}
FILES = {
    "own.jsonl": f"{json.dumps(OWN)}\n" * 2,
    "own.json": json.dumps({"rows": [OWN]}),
    "own.csv": "\ufeffGood,bad,yes,no,label\r\nThe dogs,The dog, are, is,7\r\n",
    "own.tsv": "good\tbad\tyes\tno\tlabel\nThe dogs\tThe dog\t are\t is\t7\n",
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_by_its_own_names_and_keeps_its_other_columns(name):
    task = read(FILES[name], name, partial(read_task, columns=["bad", "good", "yes", "no"], by="label"))
    pair = task.pairs[0]
    assert (pair.base, pair.source, pair.targets.texts, pair.foils.texts) == (
        "The dog",
        "The dogs",
        (" are",),
        (" is",),
    )
    assert (task.groups, task.columns["label"][0]) == (["7"], 7)
    with pytest.raises(CarrylensError, match=r"'bad', 'yes', 'no', 'label'.*--columns BASE SOURCE TARGET FOIL"):
        read(FILES[name], name, read_task)
    with pytest.raises(CarrylensError, match=r"no column 'maybe'.*'bad', 'yes'"):
        read(FILES[name], name, partial(read_task, columns=["bad", "good", "yes", "maybe"]))


def sentences(*rows, **options):
    pairs = read_task([{"sentence_good": good, "sentence_bad": bad} for good, bad in rows], **options).pairs
    return [(pair.base, pair.source, *pair.targets.texts, *pair.foils.texts) for pair in pairs]


SENTENCES = [
    ("Ann saw herself.", "Ann saw himself."),
    ("The cats don't sleep.", "The cats doesn't sleep."),
    ("Tom hurt himself.", "Tom hurt herself."),
    ("A cat doesn't sleep.", "A cat don't sleep."),
    ("The dogs here are old.", "The dog here is old."),
]


def test_whole_sentences_become_a_text_and_two_answers():
    assert sentences(*SENTENCES) == [
        ("Tom hurt", "Ann saw", " herself", " himself"),
        ("A cat", "The cats", " don't", " doesn't"),
        ("Ann saw", "Tom hurt", " himself", " herself"),
        ("The cats", "A cat", " doesn't", " don't"),
        ("The dog here", "The dogs here", " are", " is"),
    ]
    assert sentences(*SENTENCES[::-1]) == sentences(*SENTENCES)[::-1]


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ([("Dogs bark.", "Dog bark.")], "no place to cut"),
        ([("Which pen did Sue lose?", "Which did Sue lose pen?")], "have moved"),
        ([("He fed the hen.", "He fed the hen house.")], "one for one"),
        ([("Sue has rarely sung.", "Sue has ever sung."), ("Bob has once sung.", "Bob has ever sung.")], "no base"),
        # The noun after the answer decides, and not the text before it.
        ([("Sue took this pen.", "Sue took these pen."), ("Bob ate these figs.", "Bob ate this figs.")], "no base"),
    ],
)
def test_a_row_that_cannot_be_cut_with_certainty_is_left_out_and_counted(odd, reason):
    task = read_task([{"sentence_good": good, "sentence_bad": bad} for good, bad in SENTENCES + odd])
    assert task.pairs == read_task([{"sentence_good": good, "sentence_bad": bad} for good, bad in SENTENCES]).pairs
    assert len(task.columns) == len(SENTENCES)
    (said,) = task.left_out
    assert said.startswith(f"Left out {len(odd)} of the {5 + len(odd)} rows, starting with row 6") and reason in said
    with pytest.raises(CarrylensError, match=f"row 1: .*{reason}.* Give the columns"):
        sentences(*odd)


def test_a_file_s_own_prefixes_are_used():
    whole = {"sentence_good": "Sue took this pen.", "sentence_bad": "Sue took these pen."}
    two = {
        "two_prefix_prefix_good": "Sue took this",
        "two_prefix_prefix_bad": "Sue took these",
        "two_prefix_word": "pen",
    }
    task = read_task([whole | two])
    (pair,) = task.pairs
    assert (pair.base, pair.source, pair.targets.texts) == ("Sue took these", "Sue took this", (" pen",))
    assert task.metric == "log-probability"
    rows = [
        whole | {"one_prefix_prefix": prefix, "one_prefix_word_good": good, "one_prefix_word_bad": bad}
        for prefix, good, bad in (("The hens", "are", "is"), ("A hen", "is", "are"))
    ]
    assert [(pair.base, *pair.targets.texts) for pair in read_task(rows).pairs] == [
        ("A hen", " are"),
        ("The hens", " is"),
    ]


def test_a_base_is_borrowed_within_its_group_and_ten_thousand_rows_are_paired_two_by_two():
    rows = [
        {"sentence_good": f"Cow {n} {good} out.", "sentence_bad": f"Cow {n} {bad} out.", "kind": n // 2 % 5}
        for n in range(10_000)
        for good, bad in [("is", "are") if n % 2 else ("are", "is")]
    ]
    pairs = {pair.source: pair for pair in read_task(rows, by="kind").pairs}
    assert len(pairs) == len(rows)
    assert all((pairs[pair.base].group, pairs[pair.base].base) == (pair.group, text) for text, pair in pairs.items())


@pytest.mark.parametrize(
    "columns", [["sentence_bad", "sentence_good"], ["sentence_bad", "sentence_good", "target"], []]
)
def test_sentences_are_never_cut_beside_answers_that_are_named(columns):
    row = {"sentence_bad": "Where is Oslo?", "sentence_good": "Where is Lima?", "target": " Peru"}
    (pair,) = read_task([row], columns=columns, metric="probability").pairs
    assert (pair.base, pair.source, pair.targets.texts) == ("Where is Oslo?", "Where is Lima?", (" Peru",))


def test_a_nested_field_is_named_with_a_dot():
    rows = json.dumps([{"a": "1 + 2 =", "b": "4 + 2 =", "sums": {"new": " 6", "old": " 3"}}] * 2)
    task = read(rows, "own.json", partial(read_task, columns=["a", "b", "sums.new", "sums.old"]))
    assert (task.pairs[0].targets.texts, task.pairs[0].foils.texts) == ((" 6",), (" 3",))
    with pytest.raises(CarrylensError, match=r"Pair 1 has several fields .* sums\.new"):
        read(rows, "own.json", partial(read_task, columns=["a", "b", "sums"]))


def test_numbers_of_tokens_count_beside_columns_that_are_named():
    row = {"a": "x", "b": "y", "right": "Peru", "wrong": "Chad", "answers_idx": 5, "wrong_answers_idx": 6}
    (pair,) = read_task([row], columns=["a", "b", "right", "wrong"]).pairs
    assert (pair.targets.ids, pair.foils.ids) == ((5,), (6,))


def test_half_of_a_character_is_refused():
    with pytest.raises(CarrylensError, match=r"Pair 1 has .*half of a character"):
        read('{"base": "a \\ud83d", "source": "b", "target": "c", "foil": "d"}', "own.jsonl", read_task)


def test_prompts_without_answers_are_not_taken_for_sentences():
    rows = [{"a": f"From 13{year} to 13", "b": "From 1301 to 13"} for year in (52, 60)]
    rows.append({"a": "The capital of Spain", "b": "The capital of France"})
    with pytest.raises(CarrylensError, match="has no target"):
        read_task(rows, columns=["b", "a"])


def span(base, source, cell):
    (pair,) = read_task([{"base": base, "source": source, "it": cell}], spans="it", metric="kl").pairs
    (found,) = pair.spans
    return base[found.base.start : found.base.stop], source[found.source.start : found.source.stop], found.base.start


@pytest.mark.parametrize(
    ("base", "source", "cell", "expected"),
    [
        ("The dog near the gate", "The dogs near the gate", "gate", ("gate", "gate", 17)),
        ("The dog near the gate", "The dogs near the gate", "dog", ("dog", "dogs", 4)),
        ("The cat is here", "The guinea pig is here", "guinea pig", ("cat", "guinea pig", 4)),
        ("Then he ran", "Then she ran", "he", ("he", "she", 5)),
        ("Ann and Tom, Ann gave", "Ann and Tom, Tom gave", ", [Tom]", ("Ann", "Tom", 13)),
        ("From 1301 on", "From 1352 on", "13", ("13", "13", 5)),
        ("59-12=", "73-12=", "73", ("59", "73", 0)),
        ("In 1745 he", "In 1732 he", "32", ("45", "32", 5)),
        ("我的狗在跑", "我的猫在跑", "猫", ("狗", "猫", 2)),
        ("The dog ran", "The old dog ran", "old", ("", "old", 0)),
    ],
)
def test_a_span_is_found_in_both_texts(base, source, cell, expected):
    assert span(base, source, cell) == expected


@pytest.mark.parametrize(("cell", "cause"), [("cat", "in neither"), ("the", "2 times")])
def test_a_span_that_is_missing_or_twice_there_is_refused_with_its_row(cell, cause):
    rows = [{"base": "the dog by the gate", "source": "the dogs by the gate", "it": each} for each in ("gate", cell)]
    with pytest.raises(CarrylensError, match=f"Pair 2 has .*{cause}"):
        read_task(rows, spans=["it"], metric="kl")


def words_of(pair):
    return {
        span.name: (pair.base[span.base.start : span.base.stop], pair.source[span.source.start : span.source.stop])
        for span in pair.spans
    }


def test_a_span_may_be_missing_from_a_text_and_is_counted():
    rows = [
        {"base": "As he ate the pie", "source": "As he ate, the pie", "base_comma": "", "source_comma": ","},
        {"base": "As he ate, a fig", "source": "As we ate, a fig", "base_comma": ",", "source_comma": ","},
    ]
    task = read_task(rows, spans="comma", metric="kl")
    assert [words_of(pair)["comma"] for pair in task.pairs] == [("", ","), (",", ",")]
    assert task.left_out == ("In 1 of the 2 pairs a text lacks the span comma, and is not patched there.",)


TEMPLATES = [
    "The {subject} near the {other} often",
    "The {subject} that saw the {other} often",
    "Yesterday, behind a {other}, the {subject}",
    "Many people say that {subject} likes {other}",
    "{subject} is what the {other} wants most",
    "{other} and {subject} went in, and the latter",
]
NOUNS = ["cat", "dogs", "monk", "guinea pig", "sea lions", "poet", "Oslo"]


@pytest.mark.parametrize("written_as", ["one column", "two columns", "brackets"])
def test_known_spans_in_mixed_templates_and_swapped_roles_are_lined_up_rightly_or_refused(written_as):
    rng, read_rightly = random.Random(0), 0
    for _ in range(3000):
        old = dict(zip(["subject", "other"], rng.sample(NOUNS, 2), strict=True))
        fresh = [noun for noun in NOUNS if noun not in old.values()]
        exchanged = {"subject": old["other"], "other": old["subject"]}
        new = rng.choice([exchanged, old | {"subject": fresh[0]}, dict(zip(old, rng.sample(fresh, 2), strict=True))])
        template = rng.choice(TEMPLATES)
        templates = template, rng.choice([template, *TEMPLATES])
        names = ["subject"] if written_as == "brackets" else rng.choice([["subject"], ["other"], list(old)])
        row = {"base": templates[0].format(**old), "source": templates[1].format(**new)}
        if written_as == "one column":
            row |= rng.choice([old, new])
        elif written_as == "two columns":
            row |= {f"base_{name}": old[name] for name in old} | {f"source_{name}": new[name] for name in new}
        else:
            marked = [each.replace("{subject}", "[{subject}]") for each in templates]
            row = {"base": marked[0].format(**old), "source": marked[1].format(**new)}
        try:
            (pair,) = read_task([row], spans=names, metric="kl").pairs
        except CarrylensError as error:
            assert written_as == "one column" and "base_" in str(error)
            continue
        assert words_of(pair) == {name: (old[name], new[name]) for name in names}, row
        assert (pair.base, pair.source) == (templates[0].format(**old), templates[1].format(**new))
        read_rightly += 1
    assert read_rightly > 300


def texts_of(task, sets):
    return [{text for at in own for text in (task.pairs[at].base, task.pairs[at].source)} for own in sets]


LINKED = [(f"text {n}", f"text {n // 3 * 3} again", "a", "b") for n in range(60)]
EVERY_COUPLE = [(f"land {one}", f"land {other}", "a", "b") for one, other in permutations(range(12), 2)]


@pytest.mark.parametrize("rows", [LINKED, EVERY_COUPLE])
@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.5, 0.25, 0.25)])
def test_no_text_is_in_two_sets_whatever_the_order_and_the_repeats(rows, shares):
    task, shuffled = read_task(rows), read_task(random.Random(0).sample(rows + rows[:9], len(rows) + 9))
    found = texts_of(task, split(task, shares))
    assert all(found) and not any(one & other for one, other in combinations(found, 2))
    assert texts_of(shuffled, split(shuffled, shares)) == found
    assert texts_of(task, split(task, shares, seed=1)) != found


def test_each_group_is_dealt_out_evenly():
    task = read_task(
        [{"base": f"a{n}", "source": f"b{n}", "kind": n % 10 == 0} for n in range(60)], by="kind", metric="kl"
    )
    assert [sum(task.pairs[at].group == "True" for at in own) for own in split(task, (0.5, 0.5))] == [3, 3]


def test_one_base_for_all_pairs_cannot_be_split():
    task = read_task([("the same", f"text {n}", "a", "b") for n in range(20)])
    with pytest.raises(CarrylensError, match="'the same' is in 20"):
        split(task, (0.5, 0.5))


def countries(**options):
    rows = [
        {"base": f"{template} {n}", "source": f"{template} {(n + 1) % 56}", "template": template}
        | {"base_country": n, "source_country": (n + 1) % 56}
        for template in ("In", "Near")
        for n in range(56)
    ]
    return read_task(rows, metric="kl", **options)


def test_the_split_does_not_follow_the_templates_and_says_what_it_left_out():
    task = countries()
    sets = split(task, (0.5, 0.5))
    assert all(task.select(own).columns["template"].value_counts().min() > 10 for own in sets)
    said = " ".join(make_up(task, {"finding": sets[0], "test": sets[1]}))
    assert f"{len(task) - len(sets[0]) - len(sets[1])} pairs are left out" in said
    assert "By template, they have: 'In'" in said and "values of base_country" in said


@pytest.mark.parametrize("column", ["template", "country"])
def test_no_value_of_a_held_out_column_is_in_two_sets(column):
    task = countries(hold_out=column)
    finding, testing = (
        set(task.select(own).columns.filter(like=column).to_numpy().flat) for own in split(task, (0.5, 0.5))
    )
    assert finding and testing and finding.isdisjoint(testing)
    with pytest.raises(CarrylensError, match="no column 'city' to hold out"):
        countries(hold_out="city")


def test_a_held_out_span_is_its_words_and_not_the_context_that_marks_it():
    path = Path(__file__).parents[2] / "examples" / "indirect_objects.csv"
    task = read_task(path, spans="receiver", hold_out="receiver")
    finding, testing = ({words_of(task.pairs[at])["receiver"][0] for at in own} for own in split(task, (0.5, 0.5)))
    assert finding and testing and not finding & testing
