"""Time the checksum of every weight of a whole Mistral-7B, in bfloat16. It needs 15 GiB of memory."""

import torch
from gpu import config_of
from harness import measure
from transformers import AutoModelForCausalLM

from carrylens.addition.training.adder import adder_tokenizer
from carrylens.engine.identify import identify


def main():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of("Mistral-7B"), dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        # Drawing every weight would take far longer than the checksum does.
        weight.copy_(0.02 * torch.randn(weight.shape[-1]))
    timing = measure(lambda: identify(model, adder_tokenizer(1)), 3)[1]
    print(f"{model.num_parameters() / 1e9:.1f} billion weights, {torch.get_num_threads()} threads: {timing}")


if __name__ == "__main__":
    main()
