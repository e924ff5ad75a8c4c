"""Making a study of the carry ready: its settings are joined with the folder's, and its prompt is settled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from carrylens.addition.lists import STUDY_EXPERIMENTS, STUDY_FIRST
from carrylens.addition.opening import SumOpening
from carrylens.addition.repair.plan import Plan
from carrylens.addition.repair.settings import Calibration, stored_calibration
from carrylens.addition.settings import StudySettings
from carrylens.api.inputs import PathLike
from carrylens.api.sum_inputs import as_plan
from carrylens.methods.opening import Opening
from carrylens.storage import as_json
from carrylens.study.design import Design, joined
from carrylens.study.experiment import Experiment
from carrylens.study.folder import RunFolder
from carrylens.study.manifest import Manifest, StudyRequest
from carrylens.study.scope import Preset, Scope

if TYPE_CHECKING:
    pass


def carry_design(
    preset: Preset,
    scope: Scope,
    plans: Sequence[Plan | PathLike],
    calibration: Calibration | None,
    own: list[Experiment],
) -> Design:
    study = StudySettings.of(preset, scope, calibration, [as_plan(plan) for plan in plans])
    return Design(STUDY_EXPERIMENTS, own, study, STUDY_FIRST)


def prepare_carry(
    calibration: Calibration | None, folder: RunFolder, design: Design, opening: Opening, _quiet: bool
) -> tuple[Design, Opening, dict[str, Any]]:
    opening = SumOpening(opening.model, opening.tokenizer, opening.prompting, opening.loading)
    design, opening = _with_the_model(folder, _continuing(folder, design, calibration), opening)
    return design, opening, _manifest_sections(design, opening)


def _continuing(folder: RunFolder, design: Design, calibration: Calibration | None) -> Design:
    """Return the design with the folder's parts, and its calibration unless one is given, if no results would be mixed
    by that.
    """
    if not folder.is_new:
        folder.require(study={"seed": design.study.seed})
        asked = folder.manifest.asked
        study = design.study.with_parts(asked.parts)
        if calibration is None and "guided" not in study.plans:
            study = replace(
                study, calibration=replace(stored_calibration(folder.manifest), strength=study.scope.strength)
            )
        design = replace(design, study=replace(study, begun=_begun(folder.manifest, study)))
    joined(folder, design.entries)
    return design


def _begun(manifest: Manifest, study: StudySettings) -> dict[str, dict[str, Any]]:
    """Return the sizes that the preset gave the folder, if it is asked for in the same way.

    Presets change with releases.
    """
    asked = manifest.asked
    scope = {name: value for name, value in as_json(study.scope).items() if name not in ("add", "skip", "force")}
    if asked.preset != study.preset or any(asked.scope.get(name) != value for name, value in scope.items()):
        return {}
    return {
        name: {key: size for key, size in entry.sizes.items() if key != "calibration" and not key.endswith(" plan")}
        for name, entry in manifest.experiments.items()
        if not entry.code
    }


def _with_the_model(folder: RunFolder, design: Design, opening: SumOpening) -> tuple[Design, SumOpening]:
    """Return the design in this tokenizer's columns, and the opening with its prompt settled."""
    opening = opening.with_plans(list(design.study.plans.values()))
    prompting = opening.found[1].settled(paper=design.study.preset == "paper")
    opening = replace(opening, prompting=prompting)
    if opening.group > 1:
        design = replace(design, study=replace(design.study, group=opening.group))
    folder.require(prompting=prompting)
    return design, opening


def _manifest_sections(design: Design, opening: Opening) -> dict[str, Any]:
    study = design.study
    asked = StudyRequest(
        preset=study.preset,
        seed=study.seed,
        scope=as_json(study.scope),
        parts=list(study.parts),
        plans=list(study.plans),
        calibration=study.calibration,
    )
    return {"study": asked, "prompting": opening.found[1]}
