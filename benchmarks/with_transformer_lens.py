"""The map in TransformerLens: a hooked pass for each head, or its attribution patching."""

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.attribution_patching import cache_activation_and_gradient


class EachHead:
    def __init__(self, name, batch):
        self.model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()
        self.stock, self.batch = self.model, batch

    @torch.no_grad()
    def record(self):
        wanted = {"names_filter": lambda name: name.endswith(("attn.hook_v", "attn.hook_pattern")), "logits_to_keep": 1}
        logits, base = self.model.run_with_cache(self.batch.base, **wanted)
        source = self.model.run_with_cache(self.batch.source, **wanted)[1]
        self.before = self.batch.probability(logits)
        self.changes = [
            self.batch.head_changes(base["pattern", layer], base["v", layer], source["v", layer])
            for layer in range(self.model.cfg.n_layers)
        ]

    @torch.no_grad()
    def effect(self, layer, head):
        def patch(z, hook):
            z[:, :, head] += self.changes[layer][:, :, head]
            return z

        hooks = [(f"blocks.{layer}.attn.hook_z", patch)]
        logits = self.model.run_with_hooks(self.batch.base, fwd_hooks=hooks, logits_to_keep=1, use_cache=False)
        return self.batch.probability(logits) - self.before

    def attribution(self):
        """The estimates, `[pairs layers heads]`.

        Its `attribution_patch` scores head outputs, a pair at a time. This is the same method on values, in one batch,
        and in log-odds.
        """
        self.record()
        names = [f"blocks.{layer}.attn.hook_z" for layer in range(len(self.changes))]
        # The lowest hook that is named gets no gradient, so one below them all is named too.
        cache = cache_activation_and_gradient(
            self.model,
            self.batch.base,
            lambda logits: self.batch.probability(logits).logit().sum(),
            ["hook_embed", *names],
        )
        slopes = [
            (cache.gradients[name] * change).sum((1, 3)) for name, change in zip(names, self.changes, strict=True)
        ]
        before = self.before[:, None, None]
        return (before.logit() + torch.stack(slopes, 1)).sigmoid() - before
