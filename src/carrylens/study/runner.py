"""Running a study: load the model, and do each unit that the folder does not hold yet, or only say what that takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carrylens.engine.core import Engine
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import Loading
from carrylens.progress import meter
from carrylens.repair.apply import check_plan
from carrylens.repair.settings import REPAIRS
from carrylens.study.design import Design
from carrylens.study.execution import begin, cost_left, describe, run_units, units_left
from carrylens.study.folder import STUDY, Record, RunFolder, claim
from carrylens.study.forecast import Forecast, forecast
from carrylens.study.repair_units import stored_plans
from carrylens.study.units import Bench


def run_study(design: Design, model: Any, tokenizer: Any, loading: Loading, out: Path, quiet: bool) -> Record:
    with claim(out) as folder:
        with _engine_for(design, folder, model, tokenizer, loading) as engine, meter("Starting", quiet) as progress:
            begin(folder, engine, describe(engine), design.settings)
            bench = Bench(engine, out, design.calibration, design.given)
            run_units(design.units, bench, folder, design.force, progress, cost_left(design.units, folder))
            record = bench.record
        for op, suffix in (("+", ""), ("-", "-subtraction")):
            for name, plan in stored_plans(record.rows("plans", op)).items():
                if name in REPAIRS:
                    plan.save(out / "plans" / f"{name}{suffix}.json")
        folder.finish(record.tables)
        return Record(folder.manifest, record.tables)


def dry_run(design: Design, model: Any, tokenizer: Any, loading: Loading, out: Path) -> Forecast:
    folder = RunFolder(out, STUDY)
    with _engine_for(design, folder, model, tokenizer, loading) as engine:
        folder.require(model={"fingerprint": engine.fingerprint})
        return forecast(engine, units_left(design.units, folder))


@contextmanager
def _engine_for(design: Design, folder: RunFolder, model: Any, tokenizer: Any, loading: Loading) -> Iterator[Engine]:
    folder.require(**design.settings)
    with open_engine(model, tokenizer, design.prompting, loading, design.longest) as engine:
        for plan in design.given.values():
            check_plan(plan, engine)
        yield engine
