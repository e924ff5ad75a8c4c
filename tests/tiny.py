"""Tiny random models of each family, and a tokenizer with a token for each character."""

import random
import string

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = ["<pad>", "<s>", "</s>", *string.digits, *string.ascii_letters, *string.punctuation, " ", "\n"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

# Windows are shorter than any prompt and caps are small, so that both act.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "gemma": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "phi3": {"sliding_window": 9},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.3},
    "gpt2": {"num_key_value_heads": 4},
}


def tokenizer(after="", chat=CHAT):
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(
        f"<s> $A {after}".strip(), special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat, **special)


def model(family="llama", seed=0, **changes):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 256}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.25}
    tokens = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **shape | tokens | FAMILIES.get(family, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def digit_writer(family="llama", seed=0):
    """A random model that nearly always writes a digit, so that decoding goes on for many steps."""
    made = model(family, seed, tie_word_embeddings=False)
    with torch.no_grad():
        made.lm_head.weight[[i for i, token in enumerate(VOCABULARY) if token not in [*string.digits, "\n"]]] = 0
    return made


def adder():
    """A small model trained for a few seconds on two-digit sums and differences."""
    made = model(hidden_size=64, intermediate_size=128, num_hidden_layers=2, initializer_range=0.06).train()
    rng, steps = random.Random(0), 500
    optimizer = torch.optim.AdamW(made.parameters(), 5e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        texts = []
        while len(texts) < 48:
            x, y, op = rng.randrange(10, 100), rng.randrange(10, 100), rng.choice("+-")
            if 10 <= (answer := x + y if op == "+" else x - y) < 100:
                texts.append(f"{x}{op}{y}={answer}\n")
        tokens = torch.tensor([[1, *map(VOCABULARY.index, text)] for text in texts])
        logits = made(tokens[:, :-1], logits_to_keep=3, use_cache=False).logits
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -3:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(made.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return made.eval()


ADDER_TEMPLATE = "{x}{op}{y}="


def save(made, folder):
    made.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
