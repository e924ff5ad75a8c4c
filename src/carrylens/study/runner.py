"""Running a study: load the model, and do each unit that the folder does not hold yet, or only say what that takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from carrylens.engine.core import Engine
from carrylens.engine.loading import open_engine
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensError
from carrylens.progress import meter
from carrylens.repair.apply import check_plan
from carrylens.repair.settings import REPAIRS
from carrylens.study.agenda import Agenda, units_left
from carrylens.study.design import Design
from carrylens.study.folder import STUDY, Record, RunFolder, claim
from carrylens.study.forecast import Forecast, forecast
from carrylens.study.provenance import begin, provenance, require_same
from carrylens.study.repair_units import stored_plans
from carrylens.study.units import Bench


def run_study(
    design: Design, model: Any, tokenizer: Any, loading: Loading, out: Path, ray: str | None, quiet: bool
) -> Record:
    with claim(out) as folder:
        folder.require(**design.settings)
        work = _work_here if ray is None else partial(_work_on_cluster, ray)
        record = Record({}, work(design, folder, model, tokenizer, loading, quiet).tables)
        for op, suffix in (("+", ""), ("-", "-subtraction")):
            for name, plan in stored_plans(record.rows("plans", op)).items():
                if name in REPAIRS:
                    plan.save(out / "plans" / f"{name}{suffix}.json")
        folder.finish(record.tables)
        return Record(folder.manifest, record.tables)


def dry_run(design: Design, model: Any, tokenizer: Any, loading: Loading, out: Path) -> Forecast:
    folder = RunFolder(out, STUDY)
    folder.require(**design.settings)
    with _engine_for(design, model, tokenizer, loading) as engine:
        require_same(folder, provenance(engine))
        return forecast(engine, units_left(design.units, folder))


def _work_here(design: Design, folder: RunFolder, model: Any, tokenizer: Any, loading: Loading, quiet: bool) -> Agenda:
    with _engine_for(design, model, tokenizer, loading) as engine, meter("Starting", quiet) as progress:
        begin(folder, design.settings, provenance(engine))
        agenda = Agenda(design.units, folder, design.force, progress)
        agenda.work_through(Bench(engine, folder.path / "units" / "fits", design.calibration, design.given))
    return agenda


def _work_on_cluster(
    address: str, design: Design, folder: RunFolder, model: Any, tokenizer: Any, loading: Loading, quiet: bool
) -> Agenda:
    if find_spec("ray") is None:
        raise CarrylensError("Ray is not installed. Install the extra on every node: pip install 'carrylens[ray]'.")
    from carrylens.study.cluster.pool import run_on_cluster
    from carrylens.study.cluster.worker import Order

    order = Order.of(design, model, tokenizer, loading)
    with meter("Starting", quiet) as progress:
        agenda = Agenda(design.units, folder, design.force, progress)
        run_on_cluster(address, order, agenda, partial(begin, folder, design.settings))
    return agenda


@contextmanager
def _engine_for(design: Design, model: Any, tokenizer: Any, loading: Loading) -> Iterator[Engine]:
    with open_engine(model, tokenizer, design.prompting, loading, design.longest) as engine:
        for plan in design.given.values():
            check_plan(plan, engine)
        yield engine
