"""The paper's claims, each with the figures that would bear it out. All figures come from test problems."""

import pandas as pd

from carrylens.arithmetic.mistakes import KINDS
from carrylens.heads import Head
from carrylens.repair.settings import TOP
from carrylens.study.checks import Check, Claim, NoEvidence, some
from carrylens.study.evidence import can_carry, found_heads, held_out, lead_head, per_problem, traced_depths
from carrylens.study.folder import Record
from carrylens.study.intervals import Estimate, difference, mean, paired, proportion, ratio

DEEP, SHORT, LONG = 4, 5, 10


def _table(record: Record, table: str, what: str, **wanted: object) -> pd.DataFrame:
    if not can_carry(record):
        raise NoEvidence("The model does not carry reliably even at depth 1.")
    return some(record.rows(table, "+", **wanted), what)


def _lead(record: Record, depth: int = 1) -> Head:
    _table(record, "confirmation", f"trace at depth {depth}", depth=depth)
    if (head := lead_head(record, depth)) is None:
        raise NoEvidence(f"No head at depth {depth} held up on fresh pairs.")
    return head


def _share(part: pd.Series, whole: pd.Series, what: str) -> Estimate:
    if (share := ratio(part, whole)) is None:
        raise NoEvidence(f"{what} is not clearly above zero, so no share of it can be taken.")
    return share


def _deep(rows: pd.DataFrame) -> pd.DataFrame:
    return some(rows[rows["depth"] >= DEEP], f"such problems of depth {DEEP} or more")


def _fails_with_depth(record: Record) -> list[Check]:
    rows = _table(record, "behaviour", "behaviour table")
    drop = difference(proportion(rows[rows["depth"] == 1]["first_digit"]), proportion(_deep(rows)["first_digit"]))
    return [Check(f"First-digit accuracy at depth 1 minus that at depth {DEEP} and beyond", drop, 0.1)]


def _few_heads(record: Record) -> list[Check]:
    head, rows = _lead(record), _table(record, "together", "joint patch")
    count = int(rows["count"][rows["count"] <= 4].max())
    rows = rows[rows["count"] == count]
    share = _share(rows["effect"], rows["whole"], "The effect of changing the digit")
    height = (head.layer + 0.5) / record.manifest["model"]["layers"]
    return [
        Check(f"Share of the whole change that the top {count} heads move together", share, 1 / 3, is_share=True),
        Check(f"How far up the model {head} sits", Estimate(height, height, height, 1), 1 / 3, is_share=True),
    ]


def _different_heads(record: Record) -> list[Check]:
    first, _ = _lead(record), _lead(record, 2)
    rivals = [head for head in found_heads(record, 2)[:TOP] if head != first]
    checks = []
    for depth, own, other in ((1, first, rivals[0]), (2, rivals[0], first)):
        ahead, behind = (some(held_out(record, depth, head), f"test of {head}")["effect"] for head in (own, other))
        checks.append(Check(f"Lead of {own} over {other} at depth {depth}", mean(ahead.array - behind.array), 0.0))
    return checks


def _effect_fades(record: Record) -> list[Check]:
    head, deepest = _lead(record), traced_depths(record)[-1]
    if deepest == 1:
        raise NoEvidence("This run traced depth 1 only.")
    best = found_heads(record, deepest)[0]
    drop = difference(mean(held_out(record, 1, head)["effect"]), mean(held_out(record, deepest, best)["effect"]))
    return [Check(f"Effect of {head} at depth 1 minus that of {best} at depth {deepest}", drop, 0.0)]


def _leans(record: Record) -> list[Check]:
    rows = _deep(_table(record, "behaviour", "behaviour table"))
    # On a sum too long for it a model writes neither digit, which would pass for having no lean.
    torn = rows[rows["first_digit"] | rows["flipped"]]
    what = "deep problems of each kind whose digit is right but for the carry"
    accuracy = {kind: proportion(some(torn[torn["kind"] == kind], what)["first_digit"]) for kind in ("CC", "OC")}
    worse, better = sorted(accuracy, key=lambda kind: accuracy[kind].value)
    gap = difference(accuracy[better], accuracy[worse])
    # Either direction would do, so the claim fails only if the gap is small both ways.
    gap = gap._replace(high=max(gap.high, -gap.low))
    what = f"{better} minus {worse} accuracy at depth {DEEP} and beyond, among digits that are right but for the carry"
    return [Check(what, gap, 0.1)]


def _staircase(record: Record) -> list[Check]:
    head = _lead(record)
    rows = _table(record, "staircase", "staircase scores", head=str(head), offset=1)
    what = f"Share of {head}'s attention to digits that is on the next column (the bar is twice chance)"
    return [Check(what, mean(rows["share"]), 2 / float(rows["width"].mean()), is_share=True)]


def _outcomes(rows: pd.DataFrame, method: str, column: str) -> pd.Series:
    return rows[rows["method"] == method][column]


def _modular(record: Record) -> list[Check]:
    _lead(record)
    rows = per_problem(_table(record, "ablation", "ablation at depth 1", depth=1, kind="CC"))
    had_carry = _outcomes(rows, "baseline", "first_digit").to_numpy() == 1
    if not had_carry.any():
        raise NoEvidence("The untouched model got no CC1 problem right.")
    gain = paired(*(_outcomes(rows, method, "flipped")[had_carry] for method in ("zero", "random")))
    return [Check("Right CC1 first digits that lose just their carry: top heads ablated minus random heads", gain, 0.5)]


def _reweighting(record: Record) -> list[Check]:
    _lead(record)
    rows = per_problem(_table(record, "ablation", "ablation", kind="CC"))
    deep, shallow = (
        paired(_outcomes(part, "reweight", "first_digit"), _outcomes(part, "baseline", "first_digit"))
        for part in (_deep(rows), some(rows[rows["depth"] == 1], "ablation at depth 1"))
    )
    return [
        Check(f"Change in CC accuracy at depth {DEEP} and beyond", deep, 0.0),
        Check("Change in CC1 accuracy", shallow, 0.0, above=False),
    ]


def _only_values(record: Record) -> list[Check]:
    value = held_out(record, 1, _lead(record))["effect"]
    checks = []
    for site in ("query", "key", "head", "attention"):
        rows = _table(record, "sites_confirmation", f"patch of the {site} site", site=site, at="digit")
        what = f"Best {site} patch at the changed digit, as a share of the best value patch"
        checks.append(Check(what, _share(rows["effect"], value, "The value patch's effect"), 0.25, False, True))
    return checks


def _mlps_act_through_heads(record: Record) -> list[Check]:
    _lead(record)
    rows = _table(record, "mediation", "MLP patch")
    total, left = (
        rows[(rows["frozen"] != "") == frozen].groupby(["base", "source"])["effect"].sum() for frozen in (False, True)
    )
    share = _share(total - left, total, "The MLPs' effect")
    return [
        Check(
            "Share of the leading MLPs' effect that goes when the top two heads are frozen", share, 0.5, is_share=True
        )
    ]


def _sudden(record: Record) -> list[Check]:
    head, rows = _lead(record), _table(record, "states", "probes")
    right = rows.pivot_table("carry", ["x", "y"], "layer").astype(float)
    before = right.get(head.layer - 1, 0.5)
    share = _share(right[head.layer] - before, right.iloc[:, -1] - 0.5, "The last layer's probe accuracy over chance")
    return [
        Check(
            f"Share of the carry probe's rise over chance that comes in layer {head.layer}", share, 0.5, is_share=True
        )
    ]


def _repair_helps(record: Record) -> list[Check]:
    rows = _table(record, "answers", "repairs")
    rows = some(rows[rows["length"].between(LONG, 20)], f"sums of {LONG} to 20 digits")
    after, before = (rows[rows["repair"] == repair]["correct"] for repair in ("paper", "none"))
    return [Check(f"Gain from the paper's repair on sums of {LONG} to 20 digits", paired(after, before), 0.02)]


def _mistakes(record: Record) -> list[Check]:
    rows = _table(record, "answers", "kinds of mistake", repair="none", correct=False)
    checks = []
    for kind, part, sums in (
        ("missing carry", rows[rows["length"] <= SHORT], f"sums of up to {SHORT} digits"),
        ("misalignment", rows[rows["length"] >= LONG], f"sums of {LONG} digits or more"),
    ):
        mistakes = some(part, f"mistakes on {sums}")["mistake"]
        rival = max((other for other in KINDS if other != kind), key=list(mistakes).count)
        lead = paired(mistakes == kind, mistakes == rival)
        checks.append(Check(f"Share of {kind} minus that of {rival}, among mistakes on {sums}", lead, 0.0))
    return checks


CLAIMS = (
    Claim("depth", "Carrying fails with depth", "Mistral-7B: 99.21% on CC1, 29.99% on CC4", _fails_with_depth),
    Claim(
        "few-heads",
        "A few middle-to-late heads control the carry",
        "Mistral-7B: up to 50 points, in layers 15 to 20 of 32",
        _few_heads,
    ),
    Claim(
        "different-heads",
        "Different heads serve different depths",
        "Mistral-7B: L17H25 at depth 1, L20H15 beyond",
        _different_heads,
    ),
    Claim(
        "fading", "The heads' effect fades with depth", "Mistral-7B: 50 points at depth 1, 2 at depth 2", _effect_fades
    ),
    Claim("lean", "When unsure, the model leans to CC or to OC", "Mistral-7B: 29.99% on CC4, 80.24% on OC4", _leans),
    Claim("staircase", "The carry heads show a staircase", "One example, without a score", _staircase),
    Claim("modular", "Ablating them leaves modular addition", "Mistral-7B: CC1 from 99.21% to 34.80%", _modular),
    Claim(
        "reweighting",
        "Re-weighting helps deep chains and harms CC1",
        "Mistral-7B: CC4 from 29.99% to 41.83%, CC1 from 99.21% to 98.12%",
        _reweighting,
    ),
    Claim("only-values", "Only the value vectors matter", "Maps without a visible effect, and no figure", _only_values),
    Claim(
        "mlps",
        "The MLPs act through those heads",
        "The effect falls to an insignificant level",
        _mlps_act_through_heads,
    ),
    Claim(
        "sudden", "The carry appears suddenly at their layer", "Mistral-7B: t-SNE clusters part at layer 17", _sudden
    ),
    Claim(
        "repair", "The paper's repair helps long sums", "Mistral-7B: from 2.98% to 38.21% at 20 digits", _repair_helps
    ),
    Claim(
        "mistakes",
        "Missing carries dominate short sums, and misalignment long ones",
        "Mistral-7B: a chart, and no figure",
        _mistakes,
    ),
)
