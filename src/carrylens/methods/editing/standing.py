"""Edits that hold in every pass of a call that runs many passes, such as a search or a repair."""

from collections.abc import Sequence
from functools import cache

from carrylens.engine.core import Engine, Tokens
from carrylens.engine.edits import Edit as EngineEdit
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import Edit
from carrylens.methods.editing.patches import Patcher, detached
from carrylens.methods.editing.places import Text
from carrylens.methods.patching.agreement import require_agreement
from carrylens.methods.patching.contrast import StandingEdits
from carrylens.methods.patching.tokens import TokenizedTask
from carrylens.sites import SITES


def standing_edits(engine: Engine, task: TokenizedTask, edits: Sequence[Edit]) -> StandingEdits | None:
    """Return the edits that hold in both texts of each pair. A value's rows, or lists of positions, are the pairs'."""
    if not edits:
        return None
    sides = [[Text.base_of(pair), Text.source_of(pair)] for pair in task.tokens]
    patcher = Patcher(engine, task.encoder, detached(edits), [base for base, _ in sides])

    def standing(batch: Sequence[Tokens], numbers: Sequence[int], further: int) -> list[EngineEdit]:
        own = zip(batch, numbers, strict=True)
        texts = [next(text for text in sides[number] if text.tokens == tokens) for tokens, number in own]
        return patcher.patches(texts, further)

    return standing


def hold(engine: Engine, encoder: Encoder, edits: Sequence[Edit]) -> None:
    """Hold edits in every pass of a call that makes its own texts. They must be the same in every text."""
    places = [edit._place for edit in edits] + [edit._given.to for edit in edits if edit._kind == "attention"]
    reaches = [place.reach for place in places]
    if None in reaches or any(edit._kind in ("resample", "patch") or edit._is_for_last_token for edit in edits):
        raise CarrylensError(
            "On sums, an edit holds alike in every text: at all positions, or at some that count from 0, and without "
            "resampling. For others, give model.prompt(problem) to patch, record or generate."
        )
    patcher = Patcher(engine, encoder, detached(edits), [Text(())])
    # The patches of each site are compared with plain hooks on the model as it is, so that comes first.
    for site in SITES:
        if site not in engine.anatomy.faults:
            require_agreement(engine, engine.anatomy.components(site)[:1])
    least = max(filter(None, reaches), default=1)
    is_residual = any(part.site == "residual" for edit in edits for part in edit._components)
    always = cache(lambda length: patcher.patches([Text((0,) * max(length, least))]))
    # The first call may run the model, to learn a part's size.
    always(least)
    engine.hold(always, is_residual)
