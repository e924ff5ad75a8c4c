"""Finding a repair for a model: heads by patching on the finding set, strengths on the tuning set.

1. On finding sums, one gradient gives how much each head's output favours that digit over the right one.
2. On tuning sums, the leaders are zeroed greedily, for as long as long sums gain and short ones are spared.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
from torch import Tensor

from carrylens.addition.arithmetic.problem import SIDES, Pair, Problem
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.arithmetic.sampling import both_kinds, carry_pairs, fetch_pairs, uniform_problems
from carrylens.addition.carry_heads import TOP, CarryHeads
from carrylens.addition.repair.apply import told_aims
from carrylens.addition.repair.fit import Fit, HeadIndices, layers_of, pointed_heads
from carrylens.addition.repair.lessons import Batches, asking, writing
from carrylens.addition.repair.plan import (
    ASKING_ROLES,
    COPIED,
    ROLES,
    SLOTS,
    SPARED,
    TUNING_WIDTH,
    WRITING_ROLES,
    Calibration,
    Control,
    Plan,
    Pointers,
    Repair,
)
from carrylens.addition.repair.pointers import Pointing, to_pointers, to_strengths
from carrylens.addition.sums.digits import as_task, carry_patches
from carrylens.addition.sums.engine import SumEngine, on_sums
from carrylens.engine.edits import Patch
from carrylens.engine.held import Logits, RecordedTexts, Spot, adding, zeroing
from carrylens.errors import Unsupported
from carrylens.progress import Advance, ignore, part_of
from carrylens.sites import EVERY, Component, Head, as_heads
from carrylens.study.checkpoints import Checkpoints

# What `redirect` tries: the share of its own row that a head keeps, and the weight on each deciding digit.
_KEPT = (0.0, 1.0)
_WEIGHTS = (0.25, 0.5, 0.75, 1.0)
_TUNING_DEPTHS = (1, 2, 4)
_LEAST_TO_CONFIRM = 32
# As a share of the layers.
_ROOM_BELOW = 1 / 4
# A step's solve takes the cube of this.
_MOST_CANDIDATES = 512


class Calibrator:
    """Calibrates one model. Repairs that need the same heads, recordings or fit share them.

    A study gives the `carry_heads` that it has ranked, and the `reliable` ones among them. `paper` and `redirect` edit
    only reliable heads. A fit just starts from the best, and then chooses among all.
    """

    def __init__(
        self,
        engine: SumEngine,
        settings: Calibration,
        folder: Path | None = None,
        carry_heads: Mapping[int, Sequence[Head]] | None = None,
        reliable: Mapping[int, Sequence[Head]] | None = None,
    ) -> None:
        self._reliable = dict(reliable or {})
        self._engine = engine
        self._settings = settings
        self._known = dict(carry_heads or {})
        identity = (engine.identity, engine.hooks, engine.prompter.prompting, settings, self._known.get(1))
        self._checkpoints = Checkpoints(folder, identity)
        self._batches: dict[Calibration, Batches] = {}

    def plan(self, repair: Repair, advance: Advance = ignore) -> Plan:
        if repair == "paper":
            return self._paper(advance)
        if repair == "redirect":
            return self._redirect(advance)
        if repair == "uncopy":
            return self._uncopy(advance)
        if repair == "guided":
            return self.guided(advance)
        return self.blind(self.guided(part_of(advance, 0.85)), part_of(advance, 0.15))

    def guided(self, advance: Advance, control: Control | None = None, **changes: Any) -> Plan:
        """Fit `guided`, or the same fit as one of its controls, or with `changes` to its settings."""
        engine = self._engine
        settings = replace(self._settings, **changes)
        engine.require_fitting()
        carry = self._carry_heads(1, part_of(advance, 0.06))
        fetch = {
            side: self._search(side, fetch_pairs(side, settings.pairs, "find", settings.seed), part_of(advance, 0.07))
            for side in SIDES
        }
        strengths = to_strengths({}, engine)
        for side, fetching in fetch.items() if control != "no pointers" else ():
            strengths[ROLES.index("digit"), *fetching[0], SLOTS.index(side)] = 1.0
            for role in ("overflow", "digit"):
                strengths[ROLES.index(role), *carry[0], SLOTS.index(f"deciding {side}")] = 0.5
        free = self._candidates([heads[0] for heads in (carry, *fetch.values())], settings.heads)
        start = Pointing(strengths, layers_of(free, strengths), settings.isolate)
        lesson = partial(writing, engine, control, settings.isolate)
        name = f"writing {control} {replace(settings, heads=1)}"
        fit = Fit(name, start, lesson, WRITING_ROLES, free, settings.heads, settings.steps)
        strengths = fit.run(self._batches_for(start, settings), self._checkpoints, part_of(advance, 0.8))
        found = {"fetch_heads": {side: [str(head) for head in heads] for side, heads in fetch.items()}} | changes
        pointers = to_pointers(strengths, WRITING_ROLES)
        return self._plan(
            "guided", {1: carry}, found, isolate=settings.isolate, stacked=settings.stacked, pointers=pointers
        )

    def blind(self, guided: Plan, advance: Advance) -> Plan:
        """Return a plan with `guided`'s pointers, and with strengths on the same heads for the two questions."""
        start = Pointing.of(guided, self._engine)
        steps = -(-self._settings.steps // 4)
        for role in ASKING_ROLES:
            start.strengths[ROLES.index(role)] = start.strengths[ROLES.index("digit")]
        start.strengths[ROLES.index("ask column"), ..., SLOTS.index("deciding x") : SLOTS.index("first token")] = 0
        start.strengths[ROLES.index("ask overflow"), ..., SLOTS.index("x") : SLOTS.index("deciding x")] = 0
        free = pointed_heads(start.strengths)
        lesson = partial(asking, self._engine)
        fit = Fit(f"asking {guided.pointers}", start, lesson, ASKING_ROLES, free, len(free), steps)
        strengths = fit.run(self._batches_for(start, self._settings), self._checkpoints, advance)
        return replace(guided, repair="blind", pointers=to_pointers(strengths, ROLES))

    def _candidates(self, found: Sequence[Head], wanted: int) -> HeadIndices:
        """Return the heads from a little below the found ones on, or of as many layers near them as are needed or
        affordable.

        The layers below give the model room to settle a close carry before it adds it.
        """
        engine = self._engine
        layers = {head.layer for head in found}
        needed = ceil(wanted / engine.heads)
        lowest = min(layers) - ceil(engine.layers * _ROOM_BELOW)
        nearest = sorted(range(engine.layers), key=lambda at: (at < lowest, min(abs(at - own) for own in layers)))
        count = max(needed, len(layers), min(engine.layers - lowest, _MOST_CANDIDATES // engine.heads))
        return torch.arange(engine.layers * engine.heads).view(engine.layers, -1)[sorted(nearest[:count])].flatten()

    def zeroing(self, heads: Iterable[Any]) -> Plan:
        return self._plan("uncopy", {}, {}, zeroed=tuple(as_heads(heads)))

    def _uncopy(self, advance: Advance) -> Plan:
        long, short = (ceil(digits / self._engine.prompter.group) for digits in (COPIED, SPARED))
        rows = copying_heads(self._engine, long, short, self._settings.pairs, self._settings.seed)
        advance(1.0)
        if not (heads := list(rows[rows["chosen"]]["head"])):
            raise Unsupported(
                f"No head was found whose zeroing helps {COPIED}-digit sums and spares short ones, so this model may "
                "not fail by copying. Run carrylens explain on a wrong sum to see how it fails."
            )
        return self.zeroing(heads)

    def _paper(self, advance: Advance) -> Plan:
        settings = self._settings
        heads = {
            depth: found
            for depth in settings.depths
            if (found := self._heads_to_edit(depth, part_of(advance, 1 / len(settings.depths))))
        }
        return self._plan("paper", heads, {}, strength=settings.strength, ablate=settings.ablate)

    def _redirect(self, advance: Advance) -> Plan:
        heads = self._heads_to_edit(1, part_of(advance, 0.5))
        options: list[Pointers] = []
        for kept, weight in product(_KEPT, _WEIGHTS):
            pointer: tuple[float, ...] = (kept - 1, 0.0, 0.0, weight, weight, 0.0)
            pointed = dict.fromkeys(heads, pointer)
            options.append({"overflow": pointed, "digit": pointed, "end": {}})
        scores = self._checkpoints.remember(f"redirect {heads}", lambda: self._first_digit_scores(options, heads))
        advance(0.5)
        return self._plan("redirect", {1: heads}, {}, pointers=options[int(scores.argmax())])

    def _first_digit_scores(self, options: Sequence[Pointers], heads: Sequence[Head]) -> Annotated[Tensor, "options"]:
        """Return the probability of the right first digit, summed over as many CC as OC sums: a bias gains nothing."""
        engine = self._engine
        settings = self._settings
        layers = sorted({head.layer for head in heads})
        count = -(-settings.pairs // 3)
        groups = [
            both_kinds(depth, count, "tune", settings.seed, TUNING_WIDTH, group=engine.prompter.group)
            for depth in _TUNING_DEPTHS
        ]

        def scores(prompts: list[Prompt]) -> Annotated[Tensor, "rows options"]:
            layout = prompts[0].layout
            run = engine.at_the_end(prompts, keep=engine.to_resume_at(layers[:1]))
            aims = [told_aims(prompt.problem)[:1] for prompt in prompts]
            right = [engine.prompter.answer_tokens(prompt.problem)[0] for prompt in prompts]
            found = []
            for option in options:
                edits = Pointing(to_strengths(option, engine), layers, False).edits(layout, aims, layout.length - 1)
                probability = engine.resume(run, {layers[0]: 1}, layout.length - 1, edits)[:, 0].softmax(-1)
                found.append(probability[range(len(right)), right].cpu())
            return torch.stack(found, 1)

        return torch.stack(engine.each([problem for group in groups for problem in group], scores)).sum(0)

    def reliable_heads(self, depth: int, advance: Advance) -> tuple[Head, ...]:
        """Return those of the depth's leaders that move the carry on other pairs too. There may be none."""
        leaders = self._carry_heads(depth, advance)
        settings = self._settings
        if depth not in self._reliable:
            count = max(settings.pairs, _LEAST_TO_CONFIRM)
            group = self._engine.prompter.group
            pairs = carry_pairs(depth, count, "tune", settings.seed, op=settings.op, group=group)
            rows = carry_patches(self._engine, as_task(self._engine, pairs), map(str, sorted(leaders)))
            by_head = dict(list(rows.groupby(["layer", "head"])))
            self._reliable[depth] = [head for head in leaders if CarryHeads.holds_up(by_head[head])]
        return tuple(self._reliable[depth][:TOP])

    def _heads_to_edit(self, depth: int, advance: Advance) -> tuple[Head, ...]:
        """A depth without any is served by a shallower one, so depth 1 must have some."""
        heads = self.reliable_heads(depth, advance)
        if depth == 1 and not heads:
            raise Unsupported(
                "The paper and redirect repairs edit the heads that move the carry, and none does so reliably in "
                f"{'sums' if self._settings.op == '+' else 'differences'}. Try more --pairs, or --shots 3."
            )
        return heads

    def _carry_heads(self, depth: int, advance: Advance) -> tuple[Head, ...]:
        if depth in self._known:
            advance(1.0)
            return tuple(self._known[depth][:TOP])
        settings = self._settings
        group = self._engine.prompter.group
        pairs = carry_pairs(depth, settings.pairs, "find", settings.seed, op=settings.op, group=group)
        return self._search(f"depth {depth}", pairs, advance)

    def _search(self, name: str, pairs: Sequence[Pair], advance: Advance) -> tuple[Head, ...]:
        def leaders() -> Tensor:
            rows = carry_patches(self._engine, as_task(self._engine, pairs))
            return torch.tensor(as_heads(CarryHeads.ranking(rows)[:TOP]))

        found = self._checkpoints.remember(name, leaders)
        advance(1.0)
        return tuple(Head(*head) for head in found.tolist())

    def _batches_for(self, pointing: Pointing, settings: Calibration) -> Batches:
        """Recordings take memory, so only the latest are kept. They serve any number of heads, from no lower layer."""
        key = replace(settings, heads=1)
        if key not in self._batches or self._batches[key].layer > pointing.layers[0]:
            self._batches = {key: Batches(self._engine, settings, pointing)}
        return self._batches[key]

    def _plan(self, repair: Repair, carry: dict[int, tuple[Head, ...]], found: dict[str, Any], **rest: Any) -> Plan:
        engine = self._engine
        return Plan(
            repair=repair,
            model=engine.name,
            revision=engine.revision,
            fingerprint=engine.fingerprint,
            identity=engine.identity,
            prompting=engine.prompter.prompting,
            carry_heads=carry,
            op=self._settings.op,
            calibration=asdict(self._settings) | {"depths": list(self._settings.depths)} | found,
            **rest,
        )


_NOMINATED = 8
_MOST_HEADS = 4
# In the mean probability of the right first digit.
_LEAST_GAIN = 0.03
_MOST_LOSS = 0.02


class _Starts:
    """Sums whose first answer token is about to be written."""

    def __init__(self, engine: SumEngine, problems: Sequence[Problem], parts: Sequence[Component]) -> None:
        prompter = engine.prompter
        prompts = list(map(prompter.prompt, problems))
        self._engine = engine
        self.spots = [Spot(prompt.tokens, len(prompt.tokens) - 1) for prompt in prompts]
        self.held = RecordedTexts.record(engine, self.spots, parts)
        self.right = torch.tensor([prompter.answer_tokens(problem)[0] for problem in problems])
        self.copied = torch.tensor([[prompter.digit_tokens[own] for own in each.columns[0]] for each in problems])

    def chance(self, heads: Sequence[Head]) -> float:
        """Return the mean probability of the right first digit with these heads zeroed."""

        def editing(_: list[int], position: int) -> list[Patch]:
            return [zeroing(self._engine, Component("head", *head), position) for head in heads]

        def read(logits: Logits, batch: list[int]) -> Tensor:
            return logits.softmax(1)[range(len(batch)), self.right[batch]]

        return float(self.held.under(self._engine, self.spots, editing, read).mean())


@on_sums
def copying_heads(engine: SumEngine, width: int, spared: int, count: int, seed: int) -> pd.DataFrame:
    """Return a row for each nominated head, with its `slope`, and whether it was `chosen`. Those come first.

    Long sums have `width` columns, and short ones `spared`.
    """
    group = engine.prompter.group
    slopes = _slopes(engine, uniform_problems(width, count, "find", seed, group=group))
    nominated = sorted(slopes, key=lambda head: -slopes[head])[:_NOMINATED]
    parts = [Component("head", *head) for head in nominated]
    long = _Starts(engine, uniform_problems(width, count, "tune", seed, group=group), parts)
    short = _Starts(engine, uniform_problems(spared, 2 * count, "tune", seed, group=group), parts)
    floor = short.chance(()) - _MOST_LOSS
    chosen: list[Head] = []
    while len(chosen) < _MOST_HEADS:
        bar = long.chance(chosen) + _LEAST_GAIN
        chances = {head: long.chance([*chosen, head]) for head in nominated if head not in chosen}
        helpful = sorted((head for head in chances if chances[head] > bar), key=lambda head: -chances[head])
        if (best := next((head for head in helpful if short.chance([*chosen, head]) > floor), None)) is None:
            break
        chosen.append(best)
    listed = dict.fromkeys([*chosen, *nominated])
    return pd.DataFrame({"head": str(head), "slope": slopes[head], "chosen": head in chosen} for head in listed)


def _slopes(engine: SumEngine, problems: Sequence[Problem]) -> dict[Head, float]:
    """Return the slope of the copied digits' lead over the right one, for a factor on each head's output."""
    layers = [Component("head", layer, EVERY) for layer in sorted(engine.anatomy.kv_heads_in)]
    recorded = _Starts(engine, problems, layers)
    totals = torch.zeros(len(layers), engine.heads)
    for batch in recorded.held.batches(engine, recorded.spots, "gradient"):
        spots = [recorded.spots[index] for index in batch]
        with torch.enable_grad():
            more = torch.zeros_like(totals).requires_grad_()
            patches = []
            for part, factors in zip(layers, more, strict=True):
                outputs = recorded.held.activations(spots, part).unflatten(1, (engine.heads, -1))
                patches.append(adding(engine, part, spots[0].position, (outputs * factors[:, None]).flatten(1)))
            logits = recorded.held.resumed(engine, spots, patches).cpu()
            lead = (
                logits.gather(1, recorded.copied[batch]).logsumexp(1) - logits[range(len(batch)), recorded.right[batch]]
            )
            totals += torch.autograd.grad(lead.sum(), more)[0]
    means = (totals / len(problems)).tolist()
    return {
        Head(part.layer, head): slope for part, own in zip(layers, means, strict=True) for head, slope in enumerate(own)
    }
