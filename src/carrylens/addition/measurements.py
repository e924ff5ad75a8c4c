"""What a model does with sums, as tables. The built-in experiments measure with nothing else."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from carrylens.addition.arithmetic.problem import Problem, as_problem
from carrylens.addition.arithmetic.prompts import Layout
from carrylens.addition.repair.apply import answers
from carrylens.addition.repair.calibration import Calibrator
from carrylens.addition.sums import ablation, attention, copying, digits, prose, tracing
from carrylens.addition.sums import attention as cuts
from carrylens.addition.sums import digits as dependence
from carrylens.addition.sums.engine import SumEngine, open_sums, prompter_for
from carrylens.methods.model import Model

Arguments = ParamSpec("Arguments")
Found = TypeVar("Found")


def _on_the_engine(
    measure: Callable[Concatenate[SumEngine, Arguments], Found],
) -> Callable[Concatenate["Sums", Arguments], Found]:
    @wraps(measure)
    def method(sums: "Sums", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Found:
        held = sums._model._engine
        with open_sums(sums._model) if held is None else nullcontext(held) as engine:
            return engine.budget.within(lambda: measure(engine, *args, **kwargs))

    return method


@dataclass(frozen=True)
class Sums:
    """The measurements of a model on sums.

    Problems whose digits sit alike share a batch, and what their prompts start with is read once.
    """

    _model: Model

    def text(self, problem: Problem | str) -> str:
        return prompter_for(self._model._source, self._model._prompting).text(as_problem(problem))

    def layout(self, problem: Problem | str) -> Layout:
        return prompter_for(self._model._source, self._model._prompting).prompt(as_problem(problem)).layout

    first_digits = _on_the_engine(digits.first_digits)
    activations = _on_the_engine(digits.activations)
    width = _on_the_engine(digits.width)
    patch = _on_the_engine(tracing.patch)
    interchanges = _on_the_engine(tracing.interchanges)
    circuit = _on_the_engine(tracing.circuit)
    last_tokens = _on_the_engine(tracing.last_tokens)
    ablate = _on_the_engine(ablation.ablate)
    cut = _on_the_engine(cuts.cut)
    pattern = _on_the_engine(attention.pattern)
    on_the_digits = _on_the_engine(attention.on_the_digits)
    staircase = _on_the_engine(attention.staircase)
    attention_by_carry = _on_the_engine(attention.attention_by_carry)
    following = _on_the_engine(attention.following)
    within_columns = _on_the_engine(attention.within_columns)
    dependence = _on_the_engine(dependence.dependence)
    copying_heads = _on_the_engine(copying.copying_heads)
    starts = _on_the_engine(copying.starts)
    answers = _on_the_engine(answers)
    losses = _on_the_engine(prose.losses)
    require_fitting = _on_the_engine(SumEngine.require_fitting)
    # It keeps the engine, so it serves only while a run holds that open.
    _calibrator = _on_the_engine(Calibrator)
