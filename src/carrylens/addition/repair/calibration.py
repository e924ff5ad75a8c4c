"""Finding a repair for a model: heads on the finding set, and strengths on the tuning set."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from math import ceil
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from carrylens.addition.algorithm import rungs
from carrylens.addition.algorithm.ladder import Ladder
from carrylens.addition.algorithm.roles import Roles
from carrylens.addition.algorithm.steps import Steps, Zeroing
from carrylens.addition.arithmetic.problem import SIDES, Pair
from carrylens.addition.arithmetic.prompts import Prompt
from carrylens.addition.arithmetic.sampling import Split, both_kinds, carry_pairs, fetch_pairs, uniform_problems
from carrylens.addition.carry_heads import TOP, CarryHeads
from carrylens.addition.repair.apply import told_aims
from carrylens.addition.repair.fit import Fit, HeadIndices, layers_of, pointed_heads
from carrylens.addition.repair.lessons import Batches, asking, writing
from carrylens.addition.repair.plan import (
    ASKING_ROLES,
    COPIED,
    LADDER_DIGITS,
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
from carrylens.addition.sums.engine import SumEngine
from carrylens.errors import NoEvidence, Unsupported
from carrylens.methods.model import Model
from carrylens.progress import Advance, ignore, part_of
from carrylens.sites import Head, as_heads
from carrylens.study.checkpoints import Checkpoints

# What `redirect` tries: the share of its own row that a head keeps, and the weight on each deciding digit.
_KEPT = (0.0, 1.0)
_WEIGHTS = (0.25, 0.5, 0.75, 1.0)
_TUNING_DEPTHS = (1, 2, 4)
_LEAST_TO_CONFIRM = 32
# Only half of the sums that a head is priced on are long ones.
_UNCOPYING = Zeroing(price=0.02, most=4)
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
        if repair == "ladder":
            return self._ladder(advance)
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

    def copying_heads(self, long: int, short: int, count: int) -> list[str]:
        """Return the heads whose zeroing mends the first digit of sums of `long` digits, and spares `short` ones."""
        engine = self._engine
        group = engine.prompter.group
        seed = self._settings.seed

        def first_digits(split: Split) -> Steps:
            lots = (uniform_problems(ceil(digits / group), count, split, seed, group=group) for digits in (long, short))
            return Steps.of(engine, [problem for lot in lots for problem in lot], digits=1)

        return first_digits("find").to_zero([], first_digits("tune"), _UNCOPYING, seed)

    def lower_rungs(self, roles: Roles, digits: int, count: int) -> Plan:
        """Return a ladder without its top rung, tuned on `count` sums of so many `digits`."""
        return self._of_ladder(rungs.lower(roles, digits, count))

    def top_rung(self, lower: Ladder, digits: int, count: int, advance: Advance) -> Plan:
        """Return a whole ladder, whose top rung is found on `count` sums of so many `digits`."""
        return self._of_ladder(rungs.top(self._roles(count), lower, digits, advance))

    def _ladder(self, advance: Advance) -> Plan:
        count = self._settings.pairs

        def lower() -> Tensor:
            roles = self._roles(count).widest()
            parts = {role: roles.find(role, part_of(advance, 0.1)) for role in ("column", "carry")}
            ladder = rungs.lower(replace(roles, parts=parts), COPIED, count)
            return torch.tensor(list(msgspec.json.encode(ladder)), dtype=torch.uint8)

        try:
            ladder = msgspec.json.decode(bytes(self._checkpoints.remember("ladder", lower).tolist()), type=Ladder)
        except NoEvidence as reason:
            raise Unsupported(f"This model has no ladder. {reason}") from reason
        return self.top_rung(ladder, LADDER_DIGITS, count, part_of(advance, 0.8))

    def _roles(self, count: int) -> Roles:
        engine = self._engine
        return Roles.of(Model(engine.source, engine.prompter.prompting, engine), count, self._settings.seed)

    def _of_ladder(self, ladder: Ladder) -> Plan:
        return self._plan("ladder", {1: tuple(as_heads(ladder.carries))} if ladder.carries else {}, {}, ladder=ladder)

    def _uncopy(self, advance: Advance) -> Plan:
        heads = self.copying_heads(COPIED, SPARED, self._settings.pairs)
        advance(1.0)
        if not heads:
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
