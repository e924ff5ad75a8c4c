import inspect
import json
from dataclasses import replace

import pytest
import slow
import tiny
import torch

import carrylens
from carrylens import Calibration, CarrylensError, Plan, Problem, Prompting
from carrylens.addition.arithmetic.sampling import split_of, uniform_problems
from carrylens.addition.repair import lessons
from carrylens.addition.repair import pointers as blind
from carrylens.addition.repair.apply import Treatment, fallbacks, solve, told_aims
from carrylens.addition.repair.calibration import Calibrator
from carrylens.addition.repair.fit import Curvature
from carrylens.addition.repair.lessons import writing
from carrylens.addition.repair.plan import ROLES, WRITING_ROLES
from carrylens.addition.repair.pointers import Pointing, to_pointers, to_strengths
from carrylens.addition.sums.engine import open_sums
from carrylens.progress import ignore
from carrylens.sites import Head

PROBLEMS = [Problem.parse(text) for text in ("3556+2447", "4999+5001", "1234+8765", "9876+9876", "4661+3338")]
SMALL = Calibration(pairs=4, depths=(1, 2), problems=16, steps=24, heads=4)
ADDER = Prompting(template=tiny.ADDER_TEMPLATE)


def plan_for(engine, repair, **fields):
    heads = {1: (Head(0, 1), Head(2, 3)), 2: (Head(1, 0), Head(1, 2))}
    about = {"model": engine.name, "revision": None, "fingerprint": engine.fingerprint, "prompting": Prompting()}
    return Plan(repair=repair, carry_heads=heads, **about, **fields)


def random_pointers(engine, roles):
    strengths = to_strengths({}, engine)
    strengths[:, 1:] = torch.randn(strengths[:, 1:].shape, generator=torch.Generator().manual_seed(0))
    return to_pointers(strengths, roles)


def outputs(engine, problems, plan=None, control=None):
    return [each.text for each in solve(engine, problems, {"it": Treatment(plan, control)})["it"]]


@pytest.mark.parametrize("ablate", ["next", "deciding"])
@pytest.mark.parametrize(("family", "op"), [("llama", "+"), ("gemma2", "+"), ("gpt2", "+"), ("llama", "-")])
def test_the_paper_s_repair_equals_running_the_text_again_at_each_step(family, op, ablate, engine_for):
    engine = engine_for(tiny.digit_writer(family))
    problems = PROBLEMS if op == "+" else [Problem.parse(text) for text in ("5332-1338", "1004-1002", "9000-1001")]
    plan = plan_for(engine, "paper", strength=2.0, ablate=ablate, op=op)
    texts = outputs(engine, problems, plan)
    assert texts != outputs(engine, problems)
    for problem, text in zip(problems, texts, strict=True):
        edits = slow.paper_edits(plan, problem, engine.prompter.prompt(problem).layout)
        assert text == slow.write(engine, problem, len(text), edits)


def test_fallbacks_and_shuffled_carries(engine_for):
    engine = engine_for(tiny.digit_writer())
    plan = plan_for(engine, "paper", strength=2.0)
    assert [fallbacks(plan, problem) for problem in PROBLEMS] == [1, 2, 0, 0, 0]
    problems = uniform_problems(6, 12, "test")
    assert outputs(engine, problems, plan) != outputs(engine, problems, plan, "shuffled carries")


def test_a_stacked_plan_equals_a_model_that_is_given_one_position_for_each_number(engine_for):
    engine = engine_for(tiny.digit_writer())
    plan = plan_for(engine, "blind", isolate=True, pointers=random_pointers(engine, ROLES))
    problems, plain = [Problem(3556, 2447), Problem(4999, 5001)], engine.prompter.prompt(Problem(1, 1)).layout
    stacked = outputs(engine, problems, replace(plan, stacked=True))
    assert stacked != outputs(engine, problems, plan)
    ids = sorted([*range(plain.length), *(plain.x + plain.y) * 3, *[plain.length] * 50])

    def stack(_module, args, kwargs):
        return args, kwargs | {"position_ids": torch.tensor(ids)[kwargs["position_ids"]]}

    with engine.model.register_forward_pre_hook(stack, with_kwargs=True):
        assert outputs(engine, problems, plan) == stacked


def test_other_columns_of_an_isolated_sum_have_the_digit_of_their_own_two_column_sum(engine_for):
    engine = engine_for(tiny.digit_writer())
    pointing = Pointing(to_strengths({}, engine), [1], True)
    batch = next(lessons.Batches(engine, SMALL, pointing).parts_for(0))
    lesson = writing(engine, None, True, batch, 0)
    assert lesson.aims != writing(engine, None, True, batch, 1).aims
    for problem, aims, wanted in zip(batch.problems, lesson.aims, lesson.wanted.tolist(), strict=True):
        for aim, token in ((aim, token) for aim, token in zip(aims, wanted, strict=True) if aim.role == "digit"):
            later = (0, 0) if aim.deciding is None else problem.columns[aim.deciding]
            assert sum(later) != 9
            total = 10 * sum(problem.columns[aim.column]) + sum(later)
            assert engine.tokenizer.decode([token]) == f"{total:02}"[-2]


def test_a_dropped_head_s_work_goes_to_one_that_does_the_same():
    """Heads 0 and 1 are twins and head 2 is on its own, so dropping the smallest strengths would lose head 2."""
    twin, other = torch.randn(2, 2000, 6, generator=torch.Generator().manual_seed(0))
    curvature = Curvature.unknown(1, 3)
    curvature.observe(torch.zeros(2000), torch.ones(2000), torch.cat([twin, twin, other], 1))
    kept, strengths = curvature.prune(curvature.factor(), torch.tensor([[2.0, 1.0, 0.5]]).repeat_interleave(6, 1), 2)
    assert kept.tolist() == [True, False, True]
    torch.testing.assert_close(strengths, torch.tensor([[3.0, 0.5]]).repeat_interleave(6, 1), atol=0.06, rtol=0)


@pytest.mark.parametrize("isolate", [False, True])
def test_pointers_equal_a_slow_rewrite_of_every_answer_row(isolate, engine_for):
    engine = engine_for(tiny.digit_writer())
    plan = plan_for(engine, "guided", isolate=isolate, pointers=random_pointers(engine, WRITING_ROLES))
    problems = [*PROBLEMS, Problem(99995, 7), Problem(42, 31958)]
    for problem, text in zip(problems, outputs(engine, problems, plan), strict=True):
        layout, width = engine.prompter.prompt(problem).layout, problem.width
        places = [[None] * (width - len(side)) + list(side) for side in (layout.x, layout.y)]

        def visit(site, layer, pattern, problem=problem, layout=layout, width=width, places=places):
            if site != "pattern":
                return
            for query in range(pattern.shape[1]) if isolate else ():
                hidden = [*layout.x, *layout.y, *range(layout.length - 1, pattern.shape[1])]
                pattern[:, query, [key for key in hidden if key != query]] = 0
                pattern[:, query] /= pattern[:, query].sum(-1, keepdim=True)
            for query in range(layout.length - 1, pattern.shape[1]):
                column = width - len(problem.answer) + query - (layout.length - 1)
                role = "overflow" if column < 0 else "digit" if column < width else "end"
                deciding = next((i for i in range(column + 1, width) if sum(problem.columns[i]) != 9), -1)
                keys = [side[at] if 0 <= at < width else None for at in (column, deciding) for side in places]
                for head, (own, *weights) in plan.pointers[role].items():
                    if head.layer == layer:
                        pattern[head.head, query] *= 1 + own
                        for key, weight in zip([*keys, 0], weights, strict=True):
                            if key is not None:
                                pattern[head.head, query, key] += weight

        assert text == slow.write(engine, problem, len(text), lambda *_, visit=visit: visit)


def test_wrong_pointers_never_land_on_a_right_column():
    for problem in uniform_problems(5, 50, "test"):
        for right, wrong in zip(told_aims(problem), told_aims(problem, "wrong columns"), strict=True):
            assert wrong.column is not None
            assert not set(right[1:]) & (set(wrong[1:]) - {None})


def test_blind_aims_like_guided_when_the_model_answers_its_questions_rightly():
    problems = [*PROBLEMS, *uniform_problems(4, 200, "test")]

    def perfect_model(aims, digit):
        def reply(problem, aim):
            if aim.role == "ask column":
                return sum(problem.columns[aim.column]) % 10
            return int(aim.deciding is not None and sum(problem.columns[aim.deciding]) > 9)

        return [[reply(problem, aim) == digit for aim in row] for problem, row in zip(problems, aims, strict=True)]

    assert blind.blind_aims(len(problems), 4, perfect_model) == [told_aims(problem) for problem in problems]
    assert list(inspect.signature(blind.blind_aims).parameters) == ["rows", "width", "ask"]


def test_blind_depends_on_the_problem_only_through_the_model(engine_for, monkeypatch):
    """Swap the problem that each prompt claims to be, and keep its tokens: guided notices, and blind does not."""
    engine = engine_for(tiny.digit_writer())
    plan = plan_for(engine, "blind", isolate=True, pointers=random_pointers(engine, ROLES))
    plans = (plan, plan.without_questions())
    honest = [outputs(engine, PROBLEMS, each) for each in plans]
    prompt = engine.prompter.prompt
    decoys = dict(
        zip(
            PROBLEMS, map(Problem.parse, ["1111+1111", "9999+9999", "4545+5454", "5555+4445", "1818+1181"]), strict=True
        )
    )
    monkeypatch.setattr(engine.prompter, "prompt", lambda problem: replace(prompt(problem), problem=decoys[problem]))
    assert outputs(engine, PROBLEMS, plans[0]) == honest[0]
    assert outputs(engine, PROBLEMS, plans[1]) != honest[1]


def test_a_fit_lowers_the_loss_on_short_tuning_problems_with_the_weights_frozen(adder):
    with open_sums(adder, prompting=ADDER) as engine:
        weights = [parameter.clone() for parameter in engine.model.parameters()]
        plan = Calibrator(engine, SMALL).plan("blind")
        assert all(map(torch.equal, weights, engine.model.parameters()))
        assert (len(plan.heads), set(plan.pointers)) == (SMALL.heads, set(ROLES))
        fitted = Pointing.of(plan, engine)
        batch = next(lessons.Batches(engine, SMALL, fitted).parts_for(0))
        lesson = writing(engine, None, True, batch, 0)
        after, before = (lesson.losses(fitted, scale * fitted.of_queries(lesson.aims)).mean() for scale in (1, 0))
        assert after < 0.9 * before
        used = [problem for batch in lessons.draw_problems(engine, Calibration()) for problem in batch]
    assert {split_of(problem) for problem in used} == {"tune"}
    assert max(problem.width for problem in used) == 12
    assert any(len(str(problem.x)) != len(str(problem.y)) for problem in used)


def test_fits_for_several_numbers_of_heads_share_their_first_steps_and_end_as_if_alone(adder, monkeypatch):
    steps, observe = [], Curvature.observe
    monkeypatch.setattr(Curvature, "observe", lambda *given: (steps.append(1), observe(*given)))
    with open_sums(adder, prompting=ADDER) as engine:
        alone = Calibrator(engine, SMALL).guided(ignore, heads=2)
        calibrator = Calibrator(engine, SMALL)
        assert len(calibrator.guided(ignore).heads) == 4
        steps.clear()
        assert calibrator.guided(ignore, heads=2) == alone
    assert len(steps) == SMALL.steps * 3 // 4


def test_an_interrupted_calibration_resumes_to_the_same_plan(adder, tmp_path, monkeypatch):
    options = {"calibration": SMALL, "prompting": ADDER}
    unbroken = carrylens.calibrate(adder, "guided", **options)
    parts_for, steps = lessons.Batches.parts_for, []

    def interrupted(self, step):
        steps.append(step)
        if len(steps) == 17:
            raise KeyboardInterrupt
        return parts_for(self, step)

    monkeypatch.setattr(lessons.Batches, "parts_for", interrupted)
    with pytest.raises(KeyboardInterrupt):
        carrylens.calibrate(adder, "guided", out=tmp_path / "plan.json", **options)
    carrylens.calibrate(adder, "guided", out=tmp_path / "plan.json", **options)
    assert steps[17] == 14
    assert Plan.load(tmp_path / "plan.json") == unbroken
    assert [path.name for path in tmp_path.iterdir()] == ["plan.json"]


@pytest.mark.parametrize("repair", ["paper", "redirect", "guided", "blind"])
def test_calibrate_solve_and_explain_from_the_command_line(repair, adder, random_model, tmp_path, cli):
    plan, problems = tmp_path / "plan.json", tmp_path / "problems.txt"
    problems.write_text("44+28\n99995+7\n3+4\n")
    small = ["--pairs", 4, "--depths", 1, 2, "--problems", 8, "--steps", 4, "--template", tiny.ADDER_TEMPLATE]
    assert cli("calibrate", adder, "--repair", repair, "--out", plan, *small, "--json")["repair"] == repair
    answers = cli("solve", adder, "--problems", problems, "--plan", plan, "--json")["answers"]
    assert [(a["x"], a["op"], a["y"]) for a in answers] == [("44", "+", "28"), ("99995", "+", "7"), ("3", "+", "4")]
    assert [a["correct"] for a in answers] == [
        a["output"] == right for a, right in zip(answers, ("72", "100002", "7"), strict=True)
    ]
    explained = cli("explain", "44+28", "--plan", plan, "--json")
    assert (explained["repaired"], explained["kind"]) == (answers[0]["output"], "CC1")
    assert "calibrated for" in cli("solve", random_model, "--problems", problems, "--plan", plan, status=2)
    assert "prompt options" in cli("solve", adder, "--problems", problems, "--plan", plan, "--shots", 1, status=2)
    assert "repairs sums" in cli("explain", "44-28", "--plan", plan, status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 5}, "Upgrade carrylens"),
        ({"kind": "other"}, "not a carrylens plan"),
        ({"repair": "guided"}, "damaged"),
        ({"strength": float("nan")}, "damaged"),
        ({"carry_heads": {"1": ["24.0"]}}, "damaged"),
        ({"op": "*"}, "damaged"),
    ],
)
def test_a_bad_plan_is_refused(change, message, engine_for, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(plan_for(engine_for(tiny.model()), "paper").to_json() | change))
    with pytest.raises(CarrylensError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_calibrate_never_overwrites_another_file(adder, tmp_path, cli):
    (tmp_path / "notes.json").write_text("[1]")
    assert "exists" in cli("calibrate", adder, "--repair", "paper", "--out", tmp_path / "notes.json", status=2)
    assert (tmp_path / "notes.json").read_text() == "[1]"
