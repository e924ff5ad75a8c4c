"""How is a digit made? The hypothesis is that some heads fetch its column's two digits, and others its carry.

Each role is swapped between sums, at every digit of the answer but the last. Whole heads are swapped, so nothing is
fitted but their choice. The rival is that a swap copies the other sum's digit, so no swap's target is that digit.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from pandas import DataFrame

from carrylens import (
    Check,
    Component,
    DoesNotApply,
    Estimate,
    Experiment,
    Figure,
    Finding,
    Heads,
    Record,
    curves,
    dots,
    sample_sizes,
    summarise,
)
from carrylens.addition import Sums

experiment = Experiment(
    "roles",
    "Roles",
    "How is each digit made?",
    needs_skill=True,
    parts={"algorithm": "the heads that fetch each digit's column and its carry, and how they find that column"},
)
_ROLES = ("column", "carry")
_SIDES = ("x", "y")
_ITSELF = "its parts"
_RANDOM = "random parts"
_NOTHING = "no swap"
_WORDS = {"column": "the column", "carry": "the carry", "both": "both", "x": "x's digit", "y": "y's digit"}
# An operand's digit is held apart from the other's if more than this share of its swaps work.
_APART = 0.5
_FIT_STEPS = 10


@experiment.table(
    each=lambda: zip(_ROLES, _ROLES, strict=True),
    cost=4,
    method="On {role_sums} sums without an overflow, with the right digits so far fed in, a sigmoid mask nominated "
    "heads of the upper layers for each digit's column and for its carry. Other sums dropped those that were not "
    "needed.",
)
def role_parts(role: str, study: Sums, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).widest()
    return roles.as_rows(role, roles.find(role, study.advance))


@experiment.table(
    cost=3,
    method="Each role's parts were then given their outputs in another sum (an interchange intervention), and a swap "
    "counted if the predicted digit was the top token.",
)
def role_tests(study: Sums, role_parts: DataFrame, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows(role_parts)
    tables = {}
    for role, parts in roles.parts.items():
        swaps = roles.swaps(role, "test", parts)
        tables[role, _ITSELF] = swaps.test(parts)
        tables[role, _RANDOM] = swaps.test_random(parts, study.seed)
        tables[role, _NOTHING] = swaps.test()
    tables["both", _ITSELF] = roles.together()
    if heads := roles.heads("column"):
        sides = roles.looks(heads)[list(_SIDES)].idxmax(axis="columns")
        for side, own in sides.groupby(sides):
            tables[side, _ITSELF] = roles.swaps("column", "test", side=side).test(list(own.index))
    return pd.concat(roles.with_digits(rows).assign(role=role, swapped=how) for (role, how), rows in tables.items())


@experiment.table(
    each=lambda detail_sums: zip(_SIDES, _SIDES, strict=True) if detail_sums else (),
    cost=12,
    method="After each later layer, we fitted a subspace of the state to swap one operand's digit alone.",
)
def role_layers(side: str, study: Sums, role_parts: DataFrame, role_sums: int) -> DataFrame:
    roles = study.roles(role_sums).with_rows(role_parts)
    first = min(Component.parse(part).layer for part in role_parts.query("role == 'column'")["part"])
    finding, tuning, testing = (roles.swaps("column", split, ["L*RES"], side) for split in ("find", "tune", "test"))
    tables: list[DataFrame] = []
    for layer in range(first, study.model.layers - 1):
        fitted = finding.fit_inside([f"L{layer + 1}RES"], tuning, _FIT_STEPS, study.seed)
        tables.append(testing.test(fitted).assign(side=side, layer=layer))
        are_apart = [rows["right"].mean() > _APART for rows in tables]
        if any(are_apart) and not any(are_apart[-2:]):
            break
    if not tables:
        raise DoesNotApply("The column is fetched in the last layer, so no later state can be swapped.")
    return pd.concat(tables)


def _share(run: Record, role: str, swapped: str = _ITSELF) -> Estimate:
    return Estimate.proportion(run.some("role_tests", role=role, swapped=swapped)["right"])


@experiment.claim("roles", "Some parts fetch each digit's column, and others its carry")
def are_apart(heads: Heads, bar: float = 0.6, margin: float = 0.2) -> Iterator[Check]:
    """Over {bar:.0%} of the swaps of each role, and of both, give the predicted digit. Each role is over
    {margin:points} ahead of random parts of its layers.
    """
    run = heads.run
    for role in (*_ROLES, "both"):
        yield Check(f"Swaps of {_WORDS[role]} that give the predicted digit", _share(run, role), bar, is_share=True)
    for role in _ROLES:
        own, drawn = (run.some("role_tests", role=role, swapped=how)["right"] for how in (_ITSELF, _RANDOM))
        yield Check(f"Lead of {_WORDS[role]}'s parts over random ones", Estimate.paired(own, drawn), margin)


def _parts(run: Record, role: str) -> list[str]:
    rows = run.rows("role_parts", role=role)
    return [f"{row.part}[{row.rank}]" if row.rank else row.part for row in rows.itertuples()]


def _counted(run: Record, role: str) -> str:
    first = run.some("role_parts", role=role).iloc[0]
    if first["rank"]:
        return f"a fitted subspace of {first['part']}, of rank {first['rank']},"
    count = len(_parts(run, role))
    return f"{count} heads" if count > 1 else f"head {first['part']}"


@experiment.finding
def how_a_digit_is_made(heads: Heads) -> Iterator[Finding]:
    run = heads.run
    column, carry, both = (_share(run, role) for role in (*_ROLES, "both"))
    swaps = (
        f"Swapping both between sums makes the model write the digit that the arithmetic predicts in {both.percent()} "
        "of cases."
    )
    if not all(check.outcome == "supported" for check in are_apart(heads)):
        yield Finding(f"No parts were clearly found that fetch a digit's column and its carry apart. {swaps}", both)
        return
    yield Finding(
        f"To write a digit of a sum, the model fetches its column's two digits and its carry separately. The search "
        f"found {_counted(run, 'column')} for the column, and {_counted(run, 'carry')} for the carry. {swaps}",
        both,
        weight=7,
    )
    listed = " ".join(
        f"Swaps of {_WORDS[role]} alone ({', '.join(_parts(run, role))}) work in {share.percent()} of cases."
        for role, share in (("carry", carry), ("column", column))
    )
    if len(unseen := run.rows("role_tests", role="column", swapped=_ITSELF, held_out=True)):
        share = Estimate.proportion(unseen["right"]).percent()
        listed += f" For columns that the search never saw, they work in {share}."
    yield Finding(listed, column)
    if run.some("role_parts")["rank"].any():
        yield Finding(
            "Whole heads did not separate the roles, so a subspace was fitted, which is weaker evidence.", doubt=1
        )


@experiment.finding
def fetched_apart(heads: Heads) -> Finding:
    run = heads.run
    run.some("role_parts", role="column", rank=0)
    alone = {side: _share(run, side) for side in _SIDES if len(run.rows("role_tests", role=side))}
    are_apart = len(alone) == len(_SIDES) and all(share.low > _APART for share in alone.values())
    listed = " ".join(
        f"The heads that look at {side} swap its digit alone in {alone[side].percent()}." for side in alone
    )
    return Finding(f"The two digits are {'' if are_apart else 'not clearly '}fetched by different heads. {listed}")


def _by_layer(run: Record) -> DataFrame:
    return summarise(run.some("role_layers"), ["side", "layer"], "right")


@experiment.finding
def where_they_are_added(heads: Heads) -> Finding:
    table = _by_layer(heads.run)
    if (apart := table.query(f"value > {_APART}")).empty:
        best = table.loc[table["value"].idxmax()]
        return Finding(
            f"A subspace of the state swaps one operand's digit alone in at most {best['value']:.0%} of cases, after "
            f"layer {best['layer']}. So the digits are mixed by the end of the layer that fetches them, or "
            "the fit is too weak to part them.",
            figure="role-layers",
        )
    if (layer := apart["layer"].max()) == table["layer"].max():
        return Finding("An operand's digit can still be swapped alone before the last layer.", figure="role-layers")
    before, after = (table.query(f"layer == {at}")["value"].max() for at in (layer, layer + 1))
    return Finding(
        f"The digits stop being separable in layer {layer + 1}, so they are added there. Before it, one of them can be "
        f"swapped alone in {before:.0%} of cases, and after it in {after:.0%}.",
        figure="role-layers",
    )


@experiment.figure
def swaps(heads: Heads) -> Iterator[Figure]:
    rows = heads.run.some("role_tests")
    rows = rows.assign(role=rows["role"].map(_WORDS))
    table = summarise(rows, ["role", "swapped"], "right")
    caption = (
        "A swap gives some parts the outputs that they had at the same digit of another sum. It works if the model "
        "then writes the digit that the arithmetic predicts, which is neither sum's own. "
        f"{sample_sizes(table, 'test swaps')}."
    )
    shades = {_ITSELF: "blue", _RANDOM: "red", _NOTHING: "grey"}
    chart = dots(table, "role", "swapped", "swaps that give the predicted digit", fixed=shades)
    yield Figure("roles", "Swapping the column and the carry", caption, table, chart)

    table = summarise(rows[rows["swapped"] == _ITSELF], ["role", "digit"], "right")
    caption = f"The same swaps, by the digit of the answer. {sample_sizes(table, 'test swaps')} at each point."
    yield Figure("roles-by-digit", "By digit", caption, table, curves(table, "digit", "role", "swaps that work"))

    table = _by_layer(heads.run)
    caption = (
        "After each layer, a subspace of the state is fitted to swap one operand's digit alone. That works until the "
        f"two digits are added, and the search stops two layers later. {sample_sizes(table, 'test swaps')}."
    )
    chart = curves(table, "layer", "side", "swaps of one digit that work", rule=_APART)
    yield Figure("role-layers", "Where the digits are added", caption, table, chart)


@experiment.json
def found(heads: Heads) -> dict[str, Any]:
    run = heads.run
    ladder = run.rows("ladder_heads", remedy="uncopy")
    swaps = {role: _share(run, role)._asdict() for role in (*_ROLES, "both") if len(run.rows("role_tests"))}
    roles = {role: _parts(run, role) for role in _ROLES} | {"copy": list(ladder.get("head", ()))}
    return {"roles": roles, "role_swaps": swaps}
