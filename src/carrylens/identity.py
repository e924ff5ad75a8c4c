"""What makes a model the one that a run or a plan was made with. No torch."""

from dataclasses import dataclass
from typing import Any

HASH = "xxh3"


@dataclass(frozen=True)
class Identity:
    """What tells one model from another.

    `weights` has a hash of all weights for each precision in which they can be compared, `rounded` among them.
    `settings` are the config's, by their dotted names.
    """

    weights: dict[str, str]
    settings: dict[str, Any]
    tokenizer: str
    adapters: str

    @property
    def is_hashed(self) -> bool:
        """The first identities that were stored have sums of the weights instead."""
        return any(name.startswith(HASH) for name in self.weights)

    def difference(self, other: "Identity") -> str | None:
        """Return how the other model differs, if it does.

        A setting that only one library version knows does not count.
        """
        if any(other.weights.get(precision, own) != own for precision, own in self.weights.items()):
            return "its weights differ"
        for name, own in self.settings.items():
            if (its := other.settings.get(name, own)) != own:
                return f"its {name} is {its!r}, not {own!r}"
        if self.tokenizer != other.tokenizer:
            return "its tokenizer differs"
        return None if self.adapters == other.adapters else "its adapters are switched or scaled differently"
