"""Many runs as one: how often each claim holds among those that differ only in their seed."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from carrylens.evidence.intervals import proportion
from carrylens.evidence.training import DESIGNS
from carrylens.report.drawing import Figure
from carrylens.report.write_up import RunReport, WriteUp


def overview(runs: Sequence[RunReport], groups: Sequence[str], joint: Sequence[Figure]) -> RunReport:
    """`groups` names, for each run, the settings that it shares with other seeds."""
    members = {group: [run for run, own in zip(runs, groups, strict=True) if own == group] for group in groups}
    tally = pd.DataFrame({group: _tally(listed) for group, listed in members.items()}).fillna("")
    caption = (
        "Each run is judged alone, on the same test problems. In the rest the claim was weaker, open, or did not apply."
    )
    heads = pd.DataFrame(
        {"run": run.variant, "design": run.summary.get("design", "")}
        | {name.replace("_", " "): ", ".join(run.summary.get(name, ())) or "none" for name in _ROLES}
        for run in runs
    )
    figures = [
        Figure("tally", "How often each claim holds", caption, tally.reset_index(names="claim")),
        *joint,
        Figure("heads", "The confirmed heads of each run", "Each run has its own report, in its own folder.", heads),
    ]
    findings = [
        f"With {group}, Target heads were confirmed in {_having(listed, _ROLES[0])} of {len(listed)} seeds, and "
        f"Detection heads in {_having(listed, _ROLES[1])}."
        for group, listed in members.items()
    ]
    for group, listed in members.items():
        designs = np.array([run.summary.get("design") for run in listed])
        shares = "; ".join(f"{design}, {proportion(designs == design).percent()}" for design in DESIGNS)
        findings.append(f"The designs of the {len(listed)} seeds with {group} are: {shares}.")
    together = WriteUp("Across the runs", findings, [], {}, lambda: figures)
    details = {"Runs": "; ".join(run.variant for run in runs)}
    return RunReport(f"What {len(runs)} runs show together", "all", details, runs[0].manifest, {"together": together})


_ROLES = ("target_heads", "detection_heads")


def _having(runs: Sequence[RunReport], role: str) -> int:
    return sum(bool(run.summary.get(role)) for run in runs)


def _tally(runs: Sequence[RunReport]) -> dict[str, str]:
    counts = Counter((each.claim, each.verdict) for run in runs for each in run.verdicts)
    return {
        claim: f"supported in {counts[claim, 'supported']} of {len(runs)}"
        + (f", contradicted in {against}" if (against := counts[claim, "contradicted"]) else "")
        for claim, _ in counts
    }
