"""What works for one model on one device."""

import platform
import warnings
from dataclasses import asdict, dataclass
from typing import Any

from carrylens.addition.arithmetic.sampling import both_kinds
from carrylens.addition.evidence.carry import can_carry, skill
from carrylens.addition.opening import SumOpening
from carrylens.engine.settings import Loading
from carrylens.errors import CarrylensWarning
from carrylens.progress import meter
from carrylens.prompting import Prompting
from carrylens.sites import SITES
from carrylens.storage import as_json
from carrylens.study.record import Record

_PROBLEMS = 32


@dataclass(frozen=True)
class Checkup:
    """What works for one model on this device.

    `sites` has each site's `status`, and its `gap` to plain hooks beside the `effect` on which that was seen.
    `noise_floor` is how far a patch of nothing moves the logits. `first_digit` is the accuracy on the easiest sums,
    with its interval; it and the speed are None under a spelling without columns.
    """

    model: dict[str, Any]
    system: dict[str, str]
    spelling: dict[str, Any]
    shortcuts: str
    sites: list[dict[str, Any]]
    noise_floor: float
    can_add: bool | None
    first_digit: dict[str, float] | None
    tokens_per_second: float | None
    memory_gib: float

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def check(
    model: Any,
    *,
    tokenizer: Any = None,
    prompting: Prompting | None = None,
    loading: Loading | None = None,
    quiet: bool = False,
) -> Checkup:
    """Try the spelling, each site against plain hooks, the easiest sums, and the speed."""
    import torch

    from carrylens.methods.patching.agreement import agreement
    from carrylens.study.forecast import measured_rate, memory_needed
    from carrylens.study.provenance import provenance

    with (
        SumOpening(model, tokenizer, prompting, loading).open() as (opened, engine),
        meter("Checking", quiet) as progress,
    ):
        prompter = engine.prompter
        device = engine.model.device
        here = provenance(engine)
        sites = []
        for site in SITES:
            sites.append(agreement(engine, site))
            progress.advance(0.08)
        record = Record(None, {})
        rate = None
        if prompter.spelling.regular:
            rows = opened.sums.first_digits(both_kinds(1, _PROBLEMS, "find", group=prompter.group))
            record = Record(None, {"behaviour": rows})
            rate = measured_rate(engine)
        reason = engine.anatomy.runs_whole_because
        accuracy = skill(record)
        if differing := [row["site"] for row in sites if row["status"] == "DIFFERS"]:
            message = f"Patches at {', '.join(differing)} are refused on this model. Please report this output."
            warnings.warn(message, CarrylensWarning, stacklevel=2)
        processor = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        return Checkup(
            model=asdict(here.model) | {"family": engine.model.config.model_type},
            system=here.versions | {"python": platform.python_version(), "os": platform.system(), "on": processor},
            spelling=as_json(here.spelling) | {"name": prompter.spelling.name, "digits_in_a_token": prompter.group},
            shortcuts=f"off, since {reason}" if reason else "on",
            sites=sites,
            noise_floor=max(row.get("noise", 0.0) for row in sites),
            can_add=None if accuracy is None else can_carry(record),
            first_digit=None if accuracy is None else accuracy._asdict(),
            tokens_per_second=rate,
            memory_gib=memory_needed(engine),
        )
