"""Which heads carry in a sum of three numbers? Run it with `carrylens study --experiment three_operands.py`."""

import random

import carrylens

PROMPT = "Calculate: {} + {} + {} = "
LEADERS = 3


def sizes(study):
    return {"pairs": study.by_preset(24, 64, 100)}


def draw_pairs(count, seed):
    """Pairs that differ in one units digit, so that only the source carries. None comes twice."""
    rng, pairs = random.Random(seed), {}
    while len(pairs) < count:
        base = [rng.randrange(10, 30) for _ in range(3)]
        source, changed = list(base), len(pairs) % 3
        source[changed] = base[changed] // 10 * 10 + rng.randrange(10)
        if sum(number % 10 for number in base) < 10 <= sum(number % 10 for number in source):
            text = PROMPT.format(*base)
            pairs[text] = (text, PROMPT.format(*source), str(sum(source))[0], str(sum(base))[0])
    return list(pairs.values())


def units(sizes, study):
    pairs = draw_pairs(2 * sizes.pairs, study.seed)
    how = {"site": "value", "at": "changed", "quiet": True}

    def find(work):
        return carrylens.patch(work.model, pairs[: sizes.pairs], candidates=12, **how).frame

    def confirm(work):
        found = work.tables["three_search"].query("exact")
        leaders = found.groupby("component")["effect"].mean().nlargest(LEADERS).index
        return carrylens.patch(work.model, pairs[sizes.pairs :], components=list(leaders), **how).frame

    yield carrylens.Unit("three_search", find, label="Searching sums of three", reads=())
    yield carrylens.Unit("three_test", confirm, label="Confirming their heads", reads=("three_search",))


def leader(run):
    """The head that led the search, and its effect on the fresh pairs."""
    rows = run.tables["three_test"]
    head = rows["component"].iloc[0]
    return head, carrylens.Estimate.mean(rows[rows["component"] == head]["effect"])


def figures(run):
    caption = "The change in the logit difference, on pairs that played no part in the search."
    rows = run.tables["three_test"]
    yield carrylens.Figure.of_means("three", "The leading heads", caption, rows, by="component", column="effect")


def findings(run):
    head, effect = leader(run)
    interval = f"[{effect.low:+.2f}, {effect.high:+.2f}]"
    yield f"In sums of three numbers, patching {head} moves the carry by {effect.value:+.2f} logits {interval}."


def checks(run):
    head, effect = leader(run)
    yield carrylens.Check(f"Effect of {head} on fresh pairs", effect, bar=0, unit="logits")


EXPERIMENT = carrylens.Experiment(
    name="three-operands",
    title="Three operands",
    sizes=sizes,
    units=units,
    figures=figures,
    findings=findings,
    claims=[carrylens.Claim("three-operands", "A head moves the carry in a sum of three", checks)],
)
