"""Ordinary text to train on beside the sums. The untuned model writes it, so no corpus is needed."""

from typing import Any

import torch

from carrylens.errors import CarrylensError
from carrylens.training.packing import Text

PASSAGE_TOKENS = 48
_MOST, _AT_ONCE = 512, 64


@torch.no_grad()
def own_passages(model: Any, tokenizer: Any, wanted: int, seed: int) -> list[Text]:
    """Drawn from the model's own probabilities, so that on average they pull its weights nowhere."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if wanted and start is None:
        raise CarrylensError("This tokenizer has no token that starts a text. Use --preset laptop.")
    generator, passages = torch.Generator().manual_seed(seed), list[Text]()
    while len(passages) < min(wanted, _MOST):
        tokens, cache = torch.full((min(wanted, _AT_ONCE), 1), start), None
        for _ in range(PASSAGE_TOKENS):
            output = model.eval()(input_ids=tokens[:, -1:].to(model.device), past_key_values=cache, use_cache=True)
            drawn = torch.multinomial(output.logits[:, -1].float().softmax(-1).cpu(), 1, generator=generator)
            tokens, cache = torch.cat([tokens, drawn], 1), output.past_key_values
        passages += [(row[:-1], row[1:]) for row in tokens.tolist()]
    return passages
