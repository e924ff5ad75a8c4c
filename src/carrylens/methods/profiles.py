"""What a part responds to, and what it does to the next token, at one token of each text.

What a part promotes is its direct effect: the change in the logits that it makes, while every later attention block
and MLP is held at its own output. So no later part can add to that effect, or make up for it.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.engine.core import Engine
from carrylens.engine.edits import Patch
from carrylens.engine.held import RecordedTexts, Spot
from carrylens.engine.texts import Encoder
from carrylens.errors import CarrylensError
from carrylens.methods.editing.edits import At, Edit, Place, Text
from carrylens.methods.editing.patches import Patcher
from carrylens.methods.model import Model
from carrylens.methods.variables.subspace import Subspace
from carrylens.sites import EVERY, MANY, OF_A_DICTIONARY, PATTERN, Component, Head
from carrylens.tasks.task import Task

PEAK = "peak"
_TOKENS_LISTED = 8
# A neuron's or a feature's effect is averaged over so many of the texts that drive it most.
_DRIVING = 8
_OWN_COLUMNS = (
    *("part", "text", "token", "activity", "share_of_variance", "logit", "weight", "looks_at", "its_logit"),
    *("on_the_first", "value", "low", "high", "n", "sum", "ramp"),
)
_BLOCK_OF = {"head": "attention", "neuron": "mlp", "mlp-input": "mlp"}


def profile_rows(model: Model, task: Task, parts: Sequence[str | Subspace], at: At = "last") -> pd.DataFrame:
    """Return, for each part, a row for each source of the task, and one for each token that it moves most.

    A text's row has its `activity`, which for a part of several numbers is along the direction that varies most. A
    token's row has its `logit`. The place is the last token of `at`, or with `peak` where the part is most active.
    """
    if at == PEAK:
        peaks = {
            part: next(iter(model.record(task, part, at="all").values())).norm(dim=2).nan_to_num() for part in parts
        }
        # A text's first token is left out, since its activations can be a hundred times as large.
        places = {part: (1 + own[:, 1:].argmax(1, keepdim=True)).tolist() for part, own in peaks.items()}
        return pd.concat(profile_rows(model, task, [part], place) for part, place in places.items())

    components = list(map(_component, parts))

    def work(engine: Engine, _: Patcher, texts: list[Text]) -> Any:
        (place := Place.of(at)).require_in(texts)
        if not (ends := {text: max(own) for text in range(len(texts)) if (own := place.within(texts[text]))}):
            raise CarrylensError(f"No text has the place {at}. Give last, peak, a position or a span.")
        spots = [Spot(texts[number].tokens[: end + 1], end) for number, end in ends.items()]
        blocks = [block for component in components for block in _later_blocks(engine, component)]
        held = RecordedTexts.record(engine, spots, list(dict.fromkeys([*components, *blocks])))
        known = task.select(list(ends))
        about = known.columns.rename(columns=column_name).assign(text=[pair.source for pair in known.pairs])
        about["token"] = [_piece(engine, spot.text[-1]) for spot in spots]
        return pd.concat(_of_one_part(engine, held, spots, part, about) for part in parts)

    return model._on(task, [Edit.zero(part, at="last") for part in parts], False, 0, work)


def column_name(name: Any) -> Any:
    """Return what a profile calls a column of the user's, which must not be mistaken for one of its own."""
    return f"your_{name}" if name in _OWN_COLUMNS else name


def _component(part: str | Subspace) -> Component:
    component = part.part if isinstance(part, Subspace) else Component.parse(part)
    if component.site in ("query", "key", "value", "value-group") or component.head == EVERY:
        raise CarrylensError(f"{component} has no profile. Name a head, a neuron or a feature, such as L9H9 or L8N3.")
    return component


def _later_blocks(engine: Engine, part: Component) -> list[Component]:
    if part.site in OF_A_DICTIONARY:
        part = Component(*engine.anatomy.dictionaries[part.layer].writes)
    blocks = engine.in_each_layer(Component(site, EVERY) for site in ("attention", "mlp"))
    return [block for block in blocks if part.feeds(block) and block[:2] != (_BLOCK_OF.get(part.site), part.layer)]


def _of_one_part(
    engine: Engine, held: RecordedTexts, spots: Sequence[Spot], part: str | Subspace, about: pd.DataFrame
) -> pd.DataFrame:
    component = _component(part)
    state = held.activations(spots, component)
    activity, share = _leading(state @ torch.tensor(part.basis) if isinstance(part, Subspace) else state)
    rows = about.assign(activity=activity.numpy(), share_of_variance=share)
    is_driving = activity.abs() >= activity.abs().sort(descending=True).values[:_DRIVING][-1]
    counted = is_driving if component.site in MANY else torch.ones_like(is_driving)
    patcher = Patcher(engine, [Edit.zero(part, at="last")], [Text(())])
    total = torch.zeros(engine.anatomy.vocabulary)
    for batch in held.batches(engine, spots, "resume", counted.nonzero()[:, 0].tolist()):
        own = [spots[at] for at in batch]
        effects = _direct_effects(
            engine, held, own, component, patcher.patches([Text(max((spot.text for spot in own), key=len))])
        )
        total += effects.sum(0)
        if component.site == "head" and not isinstance(part, Subspace):
            looks = _looks(engine, held, own, Head(*component[1:]), effects)
            rows.loc[batch, looks.columns] = looks.set_axis(batch)
    ranked = total.argsort(descending=True).tolist()
    moved = dict.fromkeys(ranked[:_TOKENS_LISTED] + ranked[-_TOKENS_LISTED:])
    tokens = pd.DataFrame({"token": _piece(engine, at), "logit": float(total[at] / counted.sum())} for at in moved)
    return pd.concat([rows, tokens], ignore_index=True).assign(part=str(part))


def _leading(state: Annotated[Tensor, "texts size"]) -> tuple[Annotated[Tensor, "texts"], float]:
    """Return each text's place along the direction that varies most, and that direction's share of the variance."""
    if state.shape[1] == 1:
        return state[:, 0], 1.0
    _, sizes, directions = torch.linalg.svd(state - state.mean(0), full_matrices=False)
    activity = state @ directions[0]
    return activity * (1 if activity.mean() >= 0 else -1), float(sizes[0] ** 2 / sizes.square().sum().clamp_min(1e-30))


def _direct_effects(
    engine: Engine, held: RecordedTexts, spots: Sequence[Spot], part: Component, zeroing: Sequence[Any]
) -> Annotated[Tensor, "texts vocabulary"]:
    """Return what the part adds to each logit, less what it adds to all alike."""
    position = max(spot.position for spot in spots)
    holding = [
        Patch(*block.activation, position, held.activations(spots, block)[:, None, None], torch.ones(1, 1, 1))
        for block in _later_blocks(engine, part)
    ]
    effects = (held.resumed(engine, spots) - held.resumed(engine, spots, [*zeroing, *holding])).cpu()
    return effects - effects.mean(1, keepdim=True)


def _looks(engine: Engine, held: RecordedTexts, spots: Sequence[Spot], head: Head, effects: Tensor) -> pd.DataFrame:
    """Return the token beside the first that a head looks at most, with its weight, and the head's effect on it."""
    batch = held.as_a_run(engine, spots)
    keep = [(PATTERN, head.layer)]
    run = engine.forward(batch.tokens, batch.cache.before(batch.start), keep=keep, last_tokens=0)
    rows = []
    for spot, weights, own in zip(spots, run.last_rows([head])[:, 0].float(), effects, strict=True):
        # In a batch of several lengths, a text's own last token has the last place.
        weights = torch.cat([weights[: spot.position], weights[-1:]])
        at = 1 + int(weights[1:].argmax()) if spot.position else 0
        token = spot.text[at]
        looked_at = {"looks_at": _piece(engine, token), "weight": float(weights[at]), "its_logit": float(own[token])}
        rows.append(looked_at | {"on_the_first": float(weights[0])})
    return pd.DataFrame(rows)


def _piece(engine: Engine, token: int) -> str:
    return Encoder(engine.tokenizer, None).pieces((token,))[0]
