"""What the page of a `circuit` command says. Its table is that of a task's circuit."""

import json
from collections.abc import Iterator
from typing import Any

from carrylens.report import circuits
from carrylens.report.drawing import Figure
from carrylens.study.experiment import Experiment
from carrylens.study.record import Record

TABLE = "circuit"


def summary(record: Record) -> dict[str, Any]:
    rows = record.tables[TABLE]
    about = {"level": "nodes" if "node" in rows else "edges", "fresh": bool(rows["fresh"].iloc[0])}
    return {"circuit": about | circuits.circuit_summary(circuits.as_two_tables(rows)[1]), "top_heads": {}}


def findings(record: Record) -> Iterator[str]:
    found = summary(record)["circuit"]
    yield circuits.circuit_sentence(found, found["level"])


def figures(record: Record) -> Iterator[Figure]:
    rows = record.tables[TABLE]
    parts, runs = circuits.as_two_tables(rows)
    table = circuits.parts_summary(parts, runs, of_probability=rows["measure"].iloc[0] == "probability")
    yield circuits.circuit_figure(table, record.manifest.model.layers, json.loads(rows["prompt"].iloc[0]))
    yield circuits.faithfulness_figure(runs, "nodes" if "node" in rows else "edges")


EXPERIMENT = Experiment(
    name="circuit",
    title="Circuit",
    question="How much does it keep?",
    tables=(TABLE,),
    figures=figures,
    findings=findings,
    summary=summary,
)
