"""Which figures a run has, in the order of the page."""

from dataclasses import replace

from carrylens.report.carry_figures import ablation_figures, attention_figures, behaviour_figures, head_figures
from carrylens.report.causal_figures import confound_figures, site_figures, state_figures
from carrylens.report.circuit_figures import circuit_figures, history_figures, map_figures, staircase_figures
from carrylens.report.drawing import Figure
from carrylens.report.repair_figures import repair_figures
from carrylens.report.tuning_figures import cost_figures, generalisation_figures, training_figures
from carrylens.study.folder import Record

_SECTIONS = {
    "Behaviour": behaviour_figures,
    "Heads": head_figures,
    "Attention": attention_figures,
    "Ablation": ablation_figures,
    "Repair": repair_figures,
    "Other sites": site_figures,
    "States": state_figures,
    "Confounds": confound_figures,
}
_TUNING_SECTIONS = {
    "Training": training_figures,
    "Generalisation": generalisation_figures,
    "Heads": map_figures,
    "Circuit": circuit_figures,
    "Staircase": staircase_figures,
    "Checkpoints": history_figures,
    "Cost": cost_figures,
}


def figures(record: Record) -> dict[str, list[Figure]]:
    if record.is_tuning:
        return {title: list(draw(record)) for title, draw in _TUNING_SECTIONS.items()}
    sections = {title: list(draw(record, "+")) for title, draw in _SECTIONS.items()}
    sections["Subtraction"] = [
        replace(figure, name=f"subtraction-{figure.name}", title=f"{figure.title} (borrows)")
        for draw in _SECTIONS.values()
        for figure in draw(record, "-")
    ]
    return sections
