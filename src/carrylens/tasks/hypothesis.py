"""A hypothesis: a causal model of a task, as plain functions whose parameters name what they read. No torch."""

import os
import random
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Unreadable
from carrylens.tasks.spans import located
from carrylens.tasks.task import Answers
from carrylens.user_code import names_in, needed_by

Values = Mapping[str, Any]
ANSWER = "answer"


class Case(NamedTuple):
    """One text, with the `values` of its inputs and variables, its answer, and the characters where variables sit."""

    values: Values
    text: str
    answer: Answers
    places: Mapping[str, range]

    def key(self, names: Sequence[str]) -> str:
        """Return these values in a form that can be compared and hashed, whatever their types."""
        return repr([self.values[name] for name in names])


@dataclass(frozen=True, kw_only=True, eq=False)
class Hypothesis:
    """A guess at how a model does a task: from inputs, through `variables`, to an `answer`.

    `sample(rng)` returns a dictionary of inputs. Every other function names the inputs and variables that it reads by
    its parameters. An answer has its leading space, and is None where the hypothesis predicts nothing.
    A variable sits at the text's last token, or at the last token of the words that its function in `at` returns.
    The two texts of a swap agree in the inputs that `same` names.
    """

    sample: Callable[[random.Random], Values]
    text: Callable[..., str]
    variables: Mapping[str, Callable[..., Any]]
    answer: Callable[..., Any]
    at: Mapping[str, Callable[..., str]] = field(default_factory=dict)
    same: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.variables, Mapping) or not self.variables or not isinstance(self.at, Mapping):
            raise CarrylensError("Give the variables, and any places, by name: variables={'carry': lambda x, y: ...}.")
        for name in self.variables:
            if name == ANSWER or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,39}", str(name)):
                raise CarrylensError(f"A variable cannot be called {name!r}. Give it a short name, such as carry.")
        if unknown := self.at.keys() - self.variables.keys():
            raise CarrylensError(
                f"`at` names {min(unknown)}, which is no variable. Name one of {list(self.variables)}."
            )

    @cached_property
    def reads(self) -> dict[str, list[str]]:
        """Return what each variable, and then the answer, reads. A variable comes after those that it reads."""
        reads = {name: list(self._parameters(function).values()) for name, function in self.variables.items()}
        try:
            order = [name for name in TopologicalSorter(reads).static_order() if name in reads]
        except CycleError as error:
            raise CarrylensError(
                f"The variable {error.args[1][0]} reads itself, directly or through others. A variable needs a name "
                "that no input has, and may read only inputs and earlier variables."
            ) from error
        return {name: reads[name] for name in order} | {ANSWER: list(self._parameters(self.answer).values())}

    def inputs_of(self, name: str) -> list[str]:
        """Return the inputs on which a variable depends, directly or through others."""
        if name not in self.variables:
            return [name]
        return sorted({each for read in self.reads[name] for each in self.inputs_of(read)})

    def case(self, rng: random.Random) -> Case:
        """Sample inputs, and work out all that follows from them."""
        return self.case_of(_called("sample", self.sample, rng))

    def case_of(self, inputs: Values) -> Case:
        """Work out all that follows from these inputs."""
        if not isinstance(inputs, Mapping):
            raise CarrylensError(f"sample gave {inputs!r:.60}. Return a dictionary of inputs, such as {{'day': 3}}.")
        if twice := inputs.keys() & self.variables.keys():
            raise CarrylensError(f"{min(twice)} is both an input and a variable. Give the variable another name.")
        if unknown := set(self.same) - inputs.keys():
            raise CarrylensError(f"`same` names {min(unknown)}, which is no input. List some of {list(inputs)}.")
        values = self._worked_out(inputs, {})
        text = self._words("text", self.text, values)
        try:
            places = {
                name: located(name, self._words(f"at[{name!r}]", words, values).strip(), [text])[0]
                for name, words in self.at.items()
            }
        except Unreadable as error:
            raise CarrylensError(f"The hypothesis {error}") from error
        return Case(values, text, self._answer(values), places)

    def answer_with(self, case: Case, swapped: Values) -> Answers:
        """Return the case's answer if these variables had these values."""
        return self._answer(self._worked_out(case.values, swapped))

    def value(self, name: str, values: Values) -> Any:
        """Return what one variable makes of these values."""
        return self._given(name, self.variables[name], values)

    def _worked_out(self, inputs: Values, swapped: Values) -> Values:
        values = dict(inputs)
        for name in list(self.reads)[:-1]:
            values[name] = swapped[name] if name in swapped else self.value(name, values)
        return values

    def _answer(self, values: Values) -> Answers:
        answer = self._given(ANSWER, self.answer, values)
        if answer is None or isinstance(answer, Answers):
            return answer or Answers()
        return Answers((_as_text(ANSWER, answer),))

    def _words(self, name: str, function: Callable[..., str], values: Values) -> str:
        return _as_text(name, self._given(name, function, values))

    def _given(self, name: str, function: Callable[..., Any], values: Values) -> Any:
        parameters = self._parameters(function)
        if unknown := [read for read in parameters.values() if read not in values]:
            known = ", ".join(dict.fromkeys([*values, *self.variables]))
            raise CarrylensError(f"{name} reads {unknown[0]}, which is no input and no variable. Name one of {known}.")
        return _called(name, function, **{parameter: values[read] for parameter, read in parameters.items()})

    @cached_property
    def _parameters(self) -> Callable[[Callable[..., Any]], dict[str, str]]:
        """Return what each parameter of a function reads. `column_sum` reads the variable `column-sum`."""
        names = {name.replace("-", "_"): name for name in self.variables}
        return cache(lambda function: {each: names.get(each, each) for each in needed_by(function)})


def _as_text(name: str, given: object) -> str:
    if not isinstance(given, str) or not given.strip():
        raise CarrylensError(f"{name} gave {given!r:.60}. Return a text that is not empty, as str(...) makes one.")
    return given


def _called(name: str, function: Callable[..., Any], /, *arguments: Any, **values: Any) -> Any:
    try:
        return function(*arguments, **values)
    except CarrylensError:
        raise
    except Exception as error:
        given = f" for {values!r:.200}" if values else ""
        line = traceback.extract_tb(error.__traceback__)[-1].lineno
        raise CarrylensError(
            f"{name} failed with {error!r}{given}, at line {line}. Mend it. It must also take values that come from "
            "different texts."
        ) from error


def as_hypothesis(given: object) -> Hypothesis:
    """Return a hypothesis, or the one that a Python file calls HYPOTHESIS."""
    found = names_in(Path(given)).get("HYPOTHESIS") if isinstance(given, str | os.PathLike) else given
    if not isinstance(found, Hypothesis):
        raise CarrylensError(f"{given} makes no hypothesis. Write HYPOTHESIS = carrylens.Hypothesis(...).")
    return found
