"""Ordinary text to train on beside the sums. The untuned model writes it, so no corpus is needed."""

from collections.abc import Callable
from typing import Any

import torch

from carrylens.addition.training.packing import Text
from carrylens.errors import CarrylensError

PASSAGE_TOKENS = 48
_MOST = 512
_AT_ONCE = 64
# In place of whatever the model's own generation config says.
_SAMPLING = {"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_SAMPLING |= {"min_new_tokens": PASSAGE_TOKENS, "max_new_tokens": PASSAGE_TOKENS}


@torch.no_grad()
def own_passages(model: Any, tokenizer: Any, wanted: int, seed: int, say: Callable[[str], None]) -> list[Text]:
    """Return passages that are drawn from the model's own probabilities, but for the end token, so that they hardly
    pull its weights.
    """
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if wanted and start is None:
        raise CarrylensError("This tokenizer has no token that starts a text. Use --preset laptop.")
    torch.manual_seed(seed)
    passages = list[Text]()
    while len(passages) < min(wanted, _MOST):
        say(f"The untuned model is writing text to rehearse: {len(passages)} of {min(wanted, _MOST)} passages.")
        starts = torch.full((min(wanted, _AT_ONCE), 1), start, device=model.device)
        written = model.eval().generate(starts, attention_mask=torch.ones_like(starts), pad_token_id=start, **_SAMPLING)
        passages += [(row[:-1], row[1:]) for row in written.tolist()]
    return passages
