"""A small Llama with random weights, and a tokenizer of single characters and groups of digits."""

import string
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from carrylens.addition.training.settings import Growth

TEMPLATE = "{x}{op}{y}="
_START = "<s>"
_END = "</s>"
_UNKNOWN = "<unk>"
# Sums are short, so even the slowest rotation should tell their positions apart.
_ROPE = {"rope_type": "default", "rope_theta": 100.0}


def adder_tokenizer(group: int) -> Any:
    """Letters are never trained, and are there so that any prompt can be put to the model."""
    numbers = [f"{number:0{size}}" for size in range(1, group + 1) for number in range(10**size)]
    from_the_right = rf"[0-9]{{1,{group}}}(?=(?:[0-9]{{{group}}})*(?![0-9]))"
    tokens = [_START, _END, _UNKNOWN, *numbers, *string.ascii_letters, *string.punctuation, " ", "\n"]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=_UNKNOWN))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(rf"{from_the_right}|[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(f"{_START} $A", special_tokens=[(_START, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=_START, eos_token=_END, unk_token=_UNKNOWN)


def random_adder(growth: Growth, tokenizer: Any) -> Any:
    shape: dict[str, Any] = {
        "num_hidden_layers": growth.layers,
        "num_attention_heads": growth.heads,
        "hidden_size": growth.width,
        "intermediate_size": growth.width * 8 // 3,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": max(2048, 4 * growth.max_digits),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "rope_parameters": _ROPE,
    }
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(growth.seed)
        model = LlamaForCausalLM(LlamaConfig(**shape)).eval()
    model.name_or_path = "a new adder"
    return model
