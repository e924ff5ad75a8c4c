"""What a model does with sums, as tables. The built-in experiments measure with nothing else."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from carrylens.repair.answers import answers
from carrylens.repair.calibration import Calibrator
from carrylens.sums import ablation, attention, copying, cuts, dependence, digits, prose, tracing
from carrylens.sums.engine import SumEngine

Given = ParamSpec("Given")
Found = TypeVar("Found")


def _on_the_engine(
    measure: Callable[Concatenate[SumEngine, Given], Found],
) -> Callable[Concatenate["Sums", Given], Found]:
    @wraps(measure)
    def method(sums: "Sums", /, *args: Given.args, **kwargs: Given.kwargs) -> Found:
        with sums._open() as engine:
            return engine.budget.within(lambda: measure(engine, *args, **kwargs))

    return method


@dataclass(frozen=True)
class Sums:
    """`model.sums`. Problems whose digits sit alike share a batch, and what their prompts start with is read once."""

    _open: Callable[[], AbstractContextManager[SumEngine]] = field(repr=False)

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
