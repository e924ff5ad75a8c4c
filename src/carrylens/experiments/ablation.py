"""Does the model need the leading heads?

Zeroing can harm a model that does not use a head at all, by giving it a state that it has never met. So the claim rests
on the mean and on resampling, and on doing more harm than the same ablation of random heads does.
"""

from collections.abc import Iterator

from pandas import DataFrame

from carrylens import Check, Estimate, Experiment, Figure, Finding, Heads, Record, Source, dots, sample_sizes, summarise

experiment = Experiment("task-ablation", "Ablation", "Does the model need those heads?", needs_skill=True)
_DONORS = 24


@experiment.table(
    cost=11,
    method="We ablated the leading heads in both texts, by zeroing, by their mean and by resampling, beside random "
    "heads of the same layers.",
)
def task_ablation(study: Source, heads: Heads, pairs: int) -> DataFrame:
    return study.ablate(study.draw("test", pairs), study.draw("find", _DONORS), heads.few()).eval("lost = whole - left")


def _lost(run: Record, method: str, kind: str = "leading") -> Estimate:
    return Estimate.of_whole(run.some("task_ablation", method=method, kind=kind), "lost")


@experiment.claim("task-needed", "The model needs those heads")
def needed(run: Record, bar: float = 0.5) -> Iterator[Check]:
    """Their mean, and resampling, each remove over {bar:.0%} of the difference between the texts, and more than for
    random heads.
    """
    for method, name in (("mean", "their mean"), ("resample", "another text's activations")):
        what = f"Share of the difference that is lost when they are given {name}"
        yield Check(what, _lost(run, method), bar, is_share=True, no_effect=0)
        leading, random = (run.rows("task_ablation", method=method, kind=kind) for kind in ("leading", "random"))
        yield Check("Its lead over the same for random heads", Estimate.of_whole(leading, "lost", random), 0)


@experiment.finding
def losses(run: Record) -> Finding:
    lost = _lost(run, "mean")
    return Finding(
        f"With the leading heads held at their mean, {lost.percent()} of the difference between the texts is lost, and "
        f"with random heads of the same layers {_lost(run, 'mean', 'random').percent()}. Resampling the leaders loses "
        f"{_lost(run, 'resample').percent()}, and zeroing them {_lost(run, 'zero').percent()}.",
        lost,
        weight=1,
    )


@experiment.figure
def by_method(task_ablation: DataFrame) -> Figure:
    table = summarise(task_ablation, ["method", "kind"], "lost", Estimate.of_whole)
    caption = (
        f"The heads {task_ablation['heads'].iloc[0].replace(' ', ', ')} are ablated in both texts, at all positions. "
        "Means and samples come from finding pairs. The pairs take turns among 20 draws of random heads. "
        f"{sample_sizes(table, 'test pairs')}."
    )
    chart = dots(table, "method", "kind", "share of the difference that is lost", shares=False, rule=0)
    return Figure("task-ablation", "Without the leading heads", caption, table, chart)
