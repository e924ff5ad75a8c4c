"""The map in nnsight, as its docs show and tuned by hand, and cached decoding with edits to attention."""

from contextlib import ExitStack

import nnsight
import torch
from harness import load
from transformers import DynamicCache

from carrylens.engine.linear import quick_linears


class EachHead:
    def __init__(self, name, batch):
        self.stock, tokenizer = load(name)
        # Before nnsight wraps each module's forward, or the products would stay with the default library.
        self.held = ExitStack()
        self.held.enter_context(quick_linears(self.stock))
        self.model, self.batch = nnsight.TransformersModel(self.stock, tokenizer=tokenizer), batch
        self.size = self.stock.config.head_dim

    @torch.no_grad()
    def record(self):
        # Only eager attention gives patterns. The patched passes use the quicker default.
        self.stock.set_attn_implementation("eager")
        (base, self.output), (source, _) = self._read(self.batch.base), self._read(self.batch.source)
        self.stock.set_attn_implementation("sdpa")
        self.before, self.inputs = self.batch.probability(self.output.logits), [given for given, _, _ in base]
        self.changes = [
            self.batch.head_changes(pattern, old, new)
            for (_, old, pattern), (_, new, _) in zip(base, source, strict=True)
        ]

    def _read(self, tokens):
        with self.model.trace(tokens, logits_to_keep=1):
            found = nnsight.save([])
            for layer in self.model.model.layers:
                given, values = layer.input, layer.self_attn.v_proj.output.unflatten(2, (-1, self.size))
                found.append((given, values, layer.self_attn.output[1]))
            output = nnsight.save(self.model.output)
        return found, output

    @torch.no_grad()
    def effect(self, layer, head):
        with self.model.trace(self.batch.base, logits_to_keep=1, use_cache=False):
            z = self.model.model.layers[layer].self_attn.o_proj.input
            z[:, :, head * self.size : (head + 1) * self.size] += self.changes[layer][:, :, head]
            logits = self.model.output.logits.save()
        return self.batch.probability(logits) - self.before


class Tuned(EachHead):
    """A layer's heads tiled in one batch, the layers below skipped, the prefix cached, and the last token's logits."""

    @torch.no_grad()
    def effects(self, layer):
        """`[pairs heads]`."""
        heads, positions = self.changes[layer].shape[2], self.batch.changed[1]
        found = torch.empty(len(positions), heads)
        for position in positions.unique().tolist():
            rows = (positions == position).nonzero()[:, 0]
            tiled, cache = rows.repeat_interleave(heads), DynamicCache()
            for index, stored in enumerate(self.output.past_key_values.layers):
                # Of a skipped layer's cache, only the length is read.
                kept = tiled if index >= layer else rows[:1]
                cache.update(stored.keys[kept, :, :position], stored.values[kept, :, :position], index)
            change = self.changes[layer][tiled, position:] * torch.eye(heads).repeat(len(rows), 1)[:, None, :, None]
            hidden = self.inputs[layer][tiled, position:]
            inputs = {
                "input_ids": self.batch.base[tiled, position:],
                "attention_mask": torch.ones_like(self.batch.base[tiled]),
            }
            with self.model.trace(**inputs, past_key_values=cache, logits_to_keep=1):
                for index in range(layer):
                    self.model.model.layers[index].skip(hidden)
                self.model.model.layers[layer].self_attn.o_proj.input += change.flatten(2)
                logits = self.model.output.logits.save()
            after = logits[:, 0].softmax(-1).gather(1, self.batch.targets[tiled, None])
            found[rows] = after.view(len(rows), heads) - self.before[rows, None]
        return found


def cached(stock, tokenizer):
    """Gives a maker of decoding steps. Later steps must not see an edit, so each edited token is fed a second time."""
    stock.set_attn_implementation("eager")
    model = nnsight.TransformersModel(stock, tokenizer=tokenizer)

    def start(prompts):
        cache, held = DynamicCache(), list(range(len(prompts)))

        @torch.no_grad()
        def step(rows, written, edits):
            if rows != held:
                cache.batch_select_indices(torch.tensor([held.index(row) for row in rows]))
                held[:] = rows
            texts = torch.tensor([[*prompts[row].tokens, *written[row]] for row in rows])
            inputs = {"input_ids": texts[:, cache.get_seq_length() :], "attention_mask": torch.ones_like(texts)}
            with model.trace(**inputs, past_key_values=cache, logits_to_keep=1):
                for layer, edit in sorted(edits.items()):
                    output, pattern = model.model.layers[layer].self_attn.output
                    values = cache.layers[layer].values
                    values = values.repeat_interleave(pattern.shape[1] // values.shape[1], 1)
                    change = (pattern[:, :, -1:] * (edit.scale - 1) + edit.add) @ values
                    output[:, -1] += change.flatten(1) @ stock.model.layers[layer].self_attn.o_proj.weight.T
                logits = model.output.logits.save()
            if edits:
                cache.crop(-1)
            return logits

        return step

    return start


class LastTokens:
    """Texts whose last token is run again with some heads' outputs replaced, tuned as `Tuned` is.

    A text that starts another is not run by itself, and all texts of one length share a pass, whatever their edits.
    """

    @torch.no_grad()
    def __init__(self, model, texts, layers):
        self.model, self.rows, hosts = model, {}, []
        for text in sorted(set(texts), reverse=True):
            if not hosts or hosts[-1][: len(text)] != text:
                hosts.append(text)
            self.rows[text] = len(hosts) - 1
        tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, hosts)), batch_first=True)
        with model.trace(input_ids=tokens, attention_mask=torch.ones_like(tokens), logits_to_keep=1):
            found = nnsight.save({})
            for layer in sorted(layers):
                found[layer] = model.model.layers[layer].input, model.model.layers[layer].self_attn.o_proj.input
            output = nnsight.save(model.output)
        self.found, self.cache = found, output.past_key_values.layers
        self.size = self.cache[0].values.shape[-1]

    def output(self, text, head):
        return self.found[head.layer][1][self.rows[text], len(text) - 1].view(-1, self.size)[head.head]

    def pointed(self, text, head, keys):
        values = self.cache[head.layer].values[self.rows[text]]
        heads = self.found[head.layer][1].shape[-1] // self.size
        return values[head.head * len(values) // heads, keys].mean(0)

    @torch.no_grad()
    def written(self, cases):
        """The next token of each case, which is a text and the outputs that some heads are given."""
        batches, found = {}, [0] * len(cases)
        for number, (text, given) in enumerate(cases):
            lowest = min((head.layer for head in given), default=max(self.found))
            batches.setdefault((len(text) - 1, lowest), []).append(number)
        for (position, lowest), numbers in batches.items():
            tokens = self._resumed([cases[number] for number in numbers], position, lowest)
            for number, token in zip(numbers, tokens, strict=True):
                found[number] = token
        return found

    def _resumed(self, cases, position, lowest):
        rows, cache = torch.tensor([self.rows[text] for text, _ in cases]), DynamicCache()
        for index, stored in enumerate(self.cache):
            kept = rows if index >= lowest else rows[:1]
            cache.update(stored.keys[kept, :, :position], stored.values[kept, :, :position], index)
        hidden, size, model = self.found[lowest][0][rows, position, None], self.size, self.model
        outputs = {}
        for row, (_, given) in enumerate(cases):
            for head, output in given.items():
                outputs.setdefault(head.layer, torch.full((len(cases), self.found[lowest][1].shape[-1]), torch.nan))
                outputs[head.layer][row, head.head * size : (head.head + 1) * size] = output
        texts = torch.tensor([text for text, _ in cases])
        with model.trace(input_ids=texts[:, -1:], attention_mask=torch.ones_like(texts), past_key_values=cache):
            for index in range(lowest):
                model.model.layers[index].skip(hidden)
            for layer, given in sorted(outputs.items()):
                own = model.model.layers[layer].self_attn.o_proj.input
                own[:, 0] = own[:, 0].where(given.isnan(), given)
            logits = model.output.logits.save()
        return logits[:, 0].argmax(1).tolist()
