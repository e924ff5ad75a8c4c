"""How closely each site's patches agree with plain hooks, on this model and device."""

from collections.abc import Iterator
from typing import Any

import torch

from carrylens.engine.core import Engine, Tokens
from carrylens.engine.reference import plainly_patched
from carrylens.engine.sites import SITES
from carrylens.patching.contrast import Setup
from carrylens.patching.metrics import logit_difference
from carrylens.patching.pairs import TokenPair
from carrylens.patching.sweep import exact_effects

# In logits, and as a share of the largest logit for a model that rounds.
_CLOSE, _ROUNDED = 1e-3, 0.05


def agreement(engine: Engine, base: Tokens, source: Tokens) -> Iterator[dict[str, Any]]:
    """For each site, the largest `effect` and `gap` in logits over an early, a middle and a late component."""
    plain = engine.forward(*engine.split_prefix([base, source], 0)).logits[:, 0]
    target, foil = int((plain[1] - plain[0]).argmax()), int((plain[1] - plain[0]).argmin())
    pair, before = TokenPair(base, source, ((target,),), ((foil,),)), plain[0, target] - plain[0, foil]
    allowed = _ROUNDED * float(plain.abs().max()) if engine.anatomy.rounds else _CLOSE
    for site in SITES:
        if site in engine.anatomy.faults:
            yield {"site": site, "status": f"not available: {engine.anatomy.faults[site]}"}
            continue
        every = engine.anatomy.components(site)
        tried = list(dict.fromkeys([every[0], every[len(every) // 2], every[-1]]))
        found = exact_effects(engine, [pair], Setup((logit_difference,)), [(part,) for part in tried])
        logits = torch.stack([plainly_patched(engine, base, source, part) for part in tried])
        expected = (logits[:, target] - logits[:, foil] - before).cpu()
        gap = float((found.change[0, 0] - expected).abs().max())
        figures = {"effect": float(expected.abs().max()), "gap": gap, "noise": float(found.noise.max())}
        yield {"site": site, "status": "agrees" if gap <= allowed else "DIFFERS"} | figures
