"""How closely each site's patches agree with plain hooks, on this model and device."""

from collections.abc import Iterable
from typing import Any

import torch

from carrylens.engine.core import Engine
from carrylens.engine.hooks import without_user_hooks
from carrylens.engine.survey import plainly_patched, trial_tokens
from carrylens.errors import CarrylensError
from carrylens.methods.patching.contrast import Setup
from carrylens.methods.patching.metrics import logit_difference
from carrylens.methods.patching.pairs import TokenPair
from carrylens.methods.patching.recording import contrasts
from carrylens.sites import OF_A_DICTIONARY, Component

AGREES = "agrees"
# A gap is made of eight logits, each with its own rounding, and is the largest of three.
_ERRORS_ALLOWED = 4


def require_agreement(engine: Engine, components: Iterable[Component]) -> None:
    """Refuse parts that the model lacks, and sites whose patches are wrong on it. Each site is tried only once."""
    components = list(components)
    engine.check_components(components)
    sites = {component.site for component in components}
    if sites & {*OF_A_DICTIONARY}:
        sites |= {site for each in engine.anatomy.dictionaries.values() for site, _ in (each.reads, each.writes)}
    for site in sorted(sites - {*OF_A_DICTIONARY} - engine.anatomy.verified):
        found = agreement(engine, site)
        if found["status"] != AGREES:
            raise CarrylensError(
                f"On {engine.name}, a patch at the {site} site is {found['gap']:.2g} logits away from the same patch "
                "made with plain hooks, so no result there can be trusted. Run carrylens check, and report its output."
            )
        engine.anatomy.verified.add(site)


def agreement(engine: Engine, site: str) -> dict[str, Any]:
    """Return the largest `effect` and `gap` in logits, over an early, a middle and a late component."""
    if site in engine.anatomy.faults:
        return {"site": site, "status": f"not available: {engine.anatomy.faults[site]}"}
    every = engine.anatomy.components(site)
    groups = [(part,) for part in dict.fromkeys([every[0], every[len(every) // 2], every[-1]])]
    base, source = map(tuple, trial_tokens(engine).tolist())
    with without_user_hooks(engine.model):
        plain = plainly_patched(engine, base, source, [part for (part,) in groups])
        whole, _, *changes = plain - plain[1]
        target = int(whole.argmax())
        foil = int(whole.argmin())
        pair = TokenPair(base, source, ((target,),), ((foil,),))
        (contrast,) = contrasts(engine, [pair], Setup((logit_difference,)), groups)
        found, noise = contrast.changes(groups)
    expected = torch.stack([change[target] - change[foil] for change in changes]).cpu()
    gap = float((found[0, 0] - expected).abs().max())
    status = AGREES if gap <= _ERRORS_ALLOWED * engine.tolerance(plain) else "DIFFERS"
    return {
        "site": site,
        "status": status,
        "effect": float(expected.abs().max()),
        "gap": gap,
        "noise": float(noise.max()),
    }
