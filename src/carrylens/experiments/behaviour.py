"""Does the model get the first digit's carry right, at each depth? (The paper's Figure 2.)"""

from collections.abc import Sequence

import pandas as pd

from carrylens.arithmetic.problem import Problem
from carrylens.engine.core import Engine
from carrylens.experiments.rows import describe_chain, judge_first_digit


def behaviour(engine: Engine, problems: Sequence[Problem]) -> pd.DataFrame:
    """A row for each CC or OC problem."""
    prompts = [engine.prompter.prompt(problem) for problem in problems]
    rows = {}
    for batch in engine.batches(prompts):
        for index, logits in zip(batch, engine.run([prompts[i] for i in batch]).logits[:, 0], strict=True):
            rows[index] = describe_chain(problems[index]) | judge_first_digit(engine, problems[index], logits)
    return pd.DataFrame([rows[index] for index in sorted(rows)])
