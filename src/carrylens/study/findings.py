"""The findings of a study in plain sentences, computed from its tables. Brackets hold 95% intervals."""

from collections.abc import Iterator

from carrylens.engine.settings import template_advice
from carrylens.study.evidence import can_carry, held_out, lead_head, per_problem, skill, top_heads
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, paired, proportion
from carrylens.study.settings import PARTS
from carrylens.study.tuning.findings import findings as tuning_findings


def findings(record: Record) -> list[str]:
    if record.is_tuning:
        return tuning_findings(record)
    if not can_carry(record):
        return [*_cannot_add(record), *_prompt_warning(record)]
    parts = (_prompt_warning, _behaviour, _heads, _staircase, _ablation, _repairs, _subtraction)
    return [sentence for part in parts for sentence in part(record)]


def left_out(record: Record) -> list[str]:
    """What the run could have done and did not, each with the name that `--add` takes."""
    if record.is_tuning:
        return []
    ran = set(record.manifest["sizes"]["parts"])
    if not record.rows("plans", repair="blind").empty:
        ran.add("fits")
    return [f"{description} ({part})" for part, description in PARTS.items() if part not in ran]


def _cannot_add(record: Record) -> Iterator[str]:
    found = skill(record)
    assert found is not None
    yield (
        "This model cannot add reliably with this prompt. On the easiest problems, where the carry comes from the "
        f"next column, its first digit is right in {found.percent()} of {found.n}; ignoring the carry would give 50%."
    )
    yield (
        "No carry heads are reported, since the best of hundreds of heads would be noise. Try --shots 3, or another "
        "model."
    )


def _prompt_warning(record: Record) -> Iterator[str]:
    if advice := template_advice(record.rows("behaviour", depth=1)["p_digits"].mean(), "the prompt"):
        yield advice


def _behaviour(record: Record) -> Iterator[str]:
    rows = record.rows("behaviour")
    accuracy = {int(depth): proportion(part) for depth, part in rows.groupby("depth")["first_digit"]}
    sentence = f"The first digit is right in {accuracy[1].percent()} of sums whose carry is decided in the next column"
    if len(accuracy) > 1:
        depth = next((depth for depth, found in accuracy.items() if found.low <= 0.5), None)
        if depth is None:
            sentence += f", and in {accuracy[max(accuracy)].percent()} at depth {max(accuracy)}, the deepest tried"
        else:
            sentence += f". At depth {depth} that is {accuracy[depth].percent()}, not clearly above the 50% of a guess"
    yield sentence + "."


def _heads(record: Record) -> Iterator[str]:
    found = top_heads(record)

    def effects(depth: int) -> str:
        return ", ".join(f"{head} {mean(held_out(record, depth, head)['effect']).points()}" for head in found[depth])

    if found[1]:
        yield (
            "Patching one head's value at the deciding digit moves the carry. At depth 1, on fresh pairs: "
            f"{effects(1)}."
        )
    deeper = [f"at depth {depth}, {effects(depth)}" for depth in found if depth > 1 and found[depth]]
    missing = [str(depth) for depth in found if not found[depth]]
    sentences = [f"Deeper chains: {'; '.join(deeper)}."] * bool(deeper)
    sentences += [f"No reliable head at depth {' or '.join(missing)}."] * bool(missing)
    if sentences:
        yield " ".join(sentences)


def _staircase(record: Record) -> Iterator[str]:
    if head := lead_head(record):
        rows = record.rows("staircase", head=str(head), offset=1)
        yield (
            f"While the answer is written, {mean(rows['share']).percent()} of {head}'s attention to digits is on the "
            f"next column; an even spread would put {1 / rows['width'].mean():.0%} there."
        )


def _ablation(record: Record, op: str = "+") -> Iterator[str]:
    if lead_head(record, 1, op) is None:
        return
    heads = record.rows("ablation", op, depth=1, method="zero")["heads"].iloc[0].replace(" ", " and ")
    groups = per_problem(record.rows("ablation", op, depth=1)).groupby(["kind", "method"])
    right = {key: proportion(part["first_digit"]) for key, part in groups}
    yield (
        f"Hiding the deciding column from {heads} takes CC1's first digit from {right['CC', 'baseline'].value:.0%} to "
        f"{right['CC', 'zero'].percent()} and OC1's from {right['OC', 'baseline'].value:.0%} to "
        f"{right['OC', 'zero'].percent()}; with random heads CC1 is at {right['CC', 'random'].value:.0%}. In "
        f"{proportion(groups.get_group(('CC', 'zero'))['flipped']).percent()} of CC1 problems the digit is then "
        f"exactly the one without its {'carry' if op == '+' else 'borrow'}."
    )


def _repairs(record: Record) -> Iterator[str]:
    rows = record.rows("answers")
    if rows.empty:
        return
    correct = dict(list(rows.groupby(["repair", "length"])["correct"]))
    lengths = sorted(rows["length"].unique())
    near = {target: min(lengths, key=lambda length: abs(length - target)) for target in (5, 20)}
    short, untouched = near[5], correct["none", near[5]]
    yield (
        f"Untouched, the model gets {proportion(untouched).percent()} of {short}-digit sums right. The paper's repair, "
        f"told every carry, changes that by {paired(correct['paper', short], untouched).points()}; redirect, told only "
        f"where to look, by {paired(correct['redirect', short], untouched).points()}."
    )
    fitted = [name for name in ("guided", "blind") if (name, short) in correct]
    for length in sorted({near[20], lengths[-1]}) if fitted else ():
        scores = " and ".join(f"{name} {proportion(correct[name, length]).percent()}" for name in fitted)
        yield f"At {length} digits the untouched model scores {correct['none', length].mean():.0%}, {scores}."


def _subtraction(record: Record) -> Iterator[str]:
    if (found := skill(record, "-")) is None:
        return
    if not can_carry(record, "-"):
        yield (
            f"The model cannot subtract reliably: with a borrow one column away, {found.percent()} of first digits are "
            "right."
        )
        return
    borrowing, carrying = lead_head(record, 1, "-"), lead_head(record)
    if borrowing is None:
        yield "In subtraction no head moves the borrow reliably."
        return
    own = held_out(record, 1, borrowing, "-")["effect"]
    sentence = f"In subtraction the borrow goes through {borrowing}, {mean(own).points()}"
    if carrying == borrowing:
        sentence += ": the same head as in addition"
    elif carrying is not None and not (other := held_out(record, 1, carrying, "-")).empty:
        lead = mean(own.array - other["effect"].array)
        sentence += f". Addition's {carrying} moves it by {mean(other['effect']).points()}, which is "
        sentence += "clearly less" if lead.low > 0 else "not clearly less"
    yield " ".join([sentence + ".", *_ablation(record, "-")])
