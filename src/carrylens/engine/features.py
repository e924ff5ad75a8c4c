"""A dictionary inside a pass, and the check that it fits a model.

Where its site is written, the features and the error are visited like any other activation. What edits have changed in
them is then added to the site, so the error is kept, and an unedited pass is the model's own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from carrylens.engine.dictionaries import Dictionary
from carrylens.errors import CarrylensError

Vectors = Annotated[Tensor, "tokens size"]
Activation = Annotated[Tensor, "rows tokens heads size"]
Place = tuple[str, int]
# A dictionary is refused if it explains less than the first share of the variance. Below the second, it is also
# refused if it leaves twice as much unexplained as it does of another input.
_LEAST_EXPLAINED = 0.4
ABOVE_DOUBT = 0.8


@dataclass(frozen=True)
class Attached:
    """A dictionary in one model: the places that it `reads` and `writes`, and how many `features` it has."""

    dictionary: Dictionary
    reads: Place
    writes: Place
    features: int = 0

    def encoded(self, read: Vectors, centre: bool = False) -> Annotated[Tensor, "tokens features"]:
        return self.dictionary.encode(_centred(read) if centre or self.dictionary.centre else read)

    def error(self, read: Vectors, features: Tensor, written: Vectors, centre: bool = False) -> Vectors:
        """Return what the features leave out of the written site."""
        if centre or self.dictionary.centre:
            read, written = _centred(read), _centred(written)
        skipped = self.dictionary.skip(read) if self.dictionary.skip else 0
        return written - self.dictionary.decode(features) - skipped

    def visited(
        self, read: Activation, written: Activation, visit: Callable[[str, Activation], Activation], has_error: bool
    ) -> Activation:
        """Return the written site, after `visit` has been given the features, and if it is wanted the error."""
        vectors, own = (each.flatten(2).flatten(0, 1).float() for each in (read, written))
        shape = written.shape[:2]
        features = self.encoded(vectors)
        edited = visit("feature", features.view(*shape, -1, 1)).reshape(features.shape)
        # Features are sparse, so an edit changes few tokens. A gradient must pass through all of them.
        changed = torch.arange(len(own)) if edited.requires_grad else (edited != features).any(1).nonzero()[:, 0].cpu()
        step = torch.zeros_like(own)
        if len(changed):
            step[changed] = self.dictionary.decode(edited[changed]) - self.dictionary.decode(features[changed])
        if has_error:
            error = self.error(vectors, features, own)
            step = step + visit("error", error.view(*shape, 1, -1)).reshape(error.shape) - error
        return written + step.view(written.shape).to(written.dtype)

    def explained(self, read: Vectors, written: Vectors, centre: bool = False) -> float:
        """Return the share of the written site's variance over these tokens that the dictionary explains."""
        error = self.error(read, self.encoded(read, centre), written, centre)
        return 1 - float(error.square().mean() / written.var(0).mean())

    def require_fit(self, own: tuple[Vectors, Vectors], others: Mapping[str, tuple[Vectors, Vectors]]) -> None:
        """Refuse a dictionary that does not explain its `own` sites, and say which of the `others` it may be for."""
        share = self.explained(*own)
        rivals = {f"it is for {name}": self.explained(*sites) for name, sites in others.items()}
        rivals["it wants centred inputs, as with centre=True"] = self.explained(*own, centre=True)
        cause = max(rivals, key=rivals.__getitem__)
        has_a_rival = rivals[cause] > _LEAST_EXPLAINED and 1 - rivals[cause] < (1 - share) / 2
        if has_a_rival or not share > _LEAST_EXPLAINED:
            likely = "it is for another model or another scale, or these texts are unlike those that it was trained on"
            raise CarrylensError(
                f"Of the variance on these texts, {self.dictionary} explains {share:.0%}. Most likely "
                + (f"{cause}: that gives {rivals[cause]:.0%}" if has_a_rival else likely)
                + ". To use it all the same, make it in Python with check=False."
            )


def _centred(vectors: Vectors) -> Vectors:
    return vectors - vectors.mean(1, keepdim=True)
