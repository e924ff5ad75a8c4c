"""Which edges are enough for the task, and which heads write straight into the answer?"""

from collections.abc import Iterator
from typing import Any

from pandas import DataFrame

from carrylens import Check, Circuit, Estimate, Experiment, Figure, Finding, Record, Source

experiment = Experiment(
    "circuit",
    "Circuit",
    "Which edges are enough?",
    needs_skill=True,
    parts={
        "circuit": "the circuit of edges and its faithfulness, and for the carry the neurons that it passes through"
    },
)


@experiment.table(
    cost=35,
    method="A circuit was ranked by gradients on finding pairs, and run on test pairs while all else carried its "
    "{left_out} activations.",
)
def edges(study: Source, circuit_pairs: int, mask_steps: int, left_out: str) -> DataFrame:
    finding, testing = (study.draw(split, circuit_pairs) for split in ("find", "test"))
    return study.circuit(finding, testing, steps=mask_steps, ablation=left_out)


@experiment.json
def writing_heads(run: Record) -> dict[str, Any]:
    """List the heads whose edge into the logits clearly helps on the test pairs, and those that work against."""
    writers: dict[str, list[str]] = {"for": [], "against": []}
    if "receiver" in (rows := run.rows("edges")):
        direct = Circuit(rows).patches.query("exact and receiver == 'logits' and sender.str.contains('H')")
        means = {
            head: Estimate.mean(own, direct["sender"].nunique()) for head, own in direct.groupby("sender")["effect"]
        }
        for head in sorted(means, key=lambda head: -abs(means[head].value)):
            if means[head].low > 0 or means[head].high < 0:
                writers["for" if means[head].value > 0 else "against"].append(head)
    return {"writing_heads": writers}


@experiment.finding
def what_it_keeps(run: Record, edges: DataFrame) -> Iterator[str | Finding]:
    circuit = Circuit(edges)
    kept = [circuit.summary[name] for name in ("kept", "kept_low", "kept_high", "pairs")]
    yield Finding(str(circuit), None if None in kept else Estimate(*kept), "faithfulness", weight=1)
    if len(path := circuit.strongest_path) > 1:
        yield Finding(
            f"Its strongest path, whose weakest edge is the largest, is {' → '.join(path)}.", figure="circuit"
        )
    writers = writing_heads(run)["writing_heads"]
    if listed := [f"{way} it, {', '.join(heads)}" for way, heads in writers.items() if heads]:
        yield (
            f"Among the largest edges, these heads write straight into the answer: {'; '.join(listed)}. A head's whole "
            "effect can have the other sign, since later heads react to it."
        )


@experiment.claim("circuit", "A small circuit does most of the task", figure="faithfulness")
def small_circuit(edges: DataFrame, bar: float = 0.5) -> Iterator[Check]:
    """It keeps over {bar:.0%} of the change, and more than with other heads."""
    circuit = Circuit(edges)
    chosen = circuit.summary
    runs = circuit.runs[circuit.runs["size"] == chosen["size"]]
    own, random = (runs[runs["kind"] == kind] for kind in (chosen["how"], "random"))
    what = f"Share of the change that {chosen['size']:,} of the {chosen['total']:,} {chosen['level']} keep"
    yield Check(what, Estimate.of_whole(own), bar, is_share=True, no_effect=0)
    yield Check("Their lead over the same circuit with other heads", Estimate.of_whole(own, minus=random), 0)


@experiment.figure
def drawing_and_curve(edges: DataFrame) -> tuple[Figure, Figure]:
    return Circuit(edges).figures
