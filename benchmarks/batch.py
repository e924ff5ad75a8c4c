"""The tokens that every tool is given, and the arithmetic that the peers share."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batch:
    """`base` and `source` are `[pairs tokens]`, and differ in one token. `targets` are the sources' first digits."""

    base: torch.Tensor
    source: torch.Tensor
    targets: torch.Tensor

    @classmethod
    def of(cls, prompter, pairs):
        base, source = (torch.tensor([prompter.pair(pair)[which].tokens for pair in pairs]) for which in (0, 1))
        return cls(base, source, torch.tensor([prompter.digit_tokens[pair.target] for pair in pairs]))

    @property
    def changed(self):
        """The row and the position of each changed digit."""
        return tuple((self.base != self.source).nonzero().T)

    def probability(self, logits):
        return logits[:, -1].softmax(-1).gather(1, self.targets[:, None])[:, 0]

    def head_changes(self, pattern, base_values, source_values):
        """What patching a query head's value adds to its output, as `[pairs tokens heads size]`.

        The peers' stock value patch moves a whole KV group, so they are given this to add instead.
        """
        rows, positions = self.changed
        change = (source_values - base_values)[rows, positions]
        change = change.repeat_interleave(pattern.shape[1] // change.shape[1], 1)
        return pattern[rows, :, :, positions].mT[..., None] * change[:, None]
