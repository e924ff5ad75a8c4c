"""What other texts give to an edit: their mean, or the activations of one that is drawn."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import torch

from carrylens.engine.core import Tokens
from carrylens.errors import CarrylensError
from carrylens.methods.editing.activations import (
    Activation,
)
from carrylens.methods.editing.places import Text
from carrylens.sites import Component


class Donation(NamedTuple):
    """What another text has at some of its `positions`."""

    tokens: Tokens
    positions: list[int]
    activations: dict[Component, Activation]


def mean_values(
    donors: Sequence[Donation], part: Component, places: Sequence[list[int]], is_fixed: bool
) -> list[Activation]:
    if is_fixed:
        return [torch.stack([donor.activations[part] for donor in donors]).mean(0)] * len(places)
    tokens = torch.cat([donor.activations[part] for donor in donors])
    is_later = torch.tensor([at > 0 for donor in donors for at in donor.positions], dtype=torch.bool)
    first_and_later = torch.stack([tokens[~is_later].mean(0), tokens[is_later].mean(0)])
    means = [first_and_later[[int(at > 0) for at in own]] for own in places]
    if any(mean.isnan().any() for mean in means):
        raise CarrylensError(
            "The texts of Edit.mean have no token like one that is edited: a text's first token takes the mean of "
            "first tokens, and any other that of later ones. Give texts like the edited ones."
        )
    return means


def drawn_values(donors: Sequence[Donation], part: Component, text: Text, places: list[int], seed: int) -> Activation:
    if places and max(places) >= len(text.tokens):
        raise CarrylensError(
            "The texts to resample from have no activations for the tokens that are generated. Name the positions, "
            f"such as at=range({len(text.tokens)}) for the prompt, or use Edit.mean."
        )
    if not places:
        return donors[0].activations[part][:0]
    others = [donor for donor in donors if donor.tokens != text.tokens]
    if not (fitting := [donor for donor in others if len(donor.positions) == len(places)]):
        raise CarrylensError(
            f"No text to resample from has {len(places)} tokens there, as the edited one has, apart from that text "
            "itself. Add one, or name the positions."
        )
    return random.Random(f"{text.tokens} {seed}").choice(fitting).activations[part]
