"""Where in the texts is the difference held, layer by layer, and where does each leading head look?

A head may do its work before the last token. So each is first patched at one place after another, and its attention
is read from the place where that matters most.
"""

from collections.abc import Iterator

from pandas import DataFrame

from carrylens import Estimate, Experiment, Figure, Heads, NoEvidence, Source, heatmap, sample_sizes, summarise

layers = Experiment("task-layers", "Layers", "Where is the difference held?", needs_skill=True)


@layers.table(cost=6, method="We patched the residual stream of each layer at each place of the texts in turn.")
def task_layers(study: Source, pairs: int) -> DataFrame:
    return study.patch(study.draw("find", max(2, pairs // 2)), site="residual", by_place=True)


def _shares(rows: DataFrame) -> DataFrame:
    return summarise(rows, ["position", "place", "layer"], "effect", Estimate.of_whole).sort_values(
        ["position", "layer"]
    )


@layers.finding
def route(task_layers: DataFrame) -> str:
    held = _shares(task_layers).query("low > 0.5").groupby("place", sort=False)["layer"].agg(["min", "max"])
    stays = [
        f"at “{place}” in layer {first}" if first == last else f"at “{place}” between layers {first} and {last}"
        for place, (first, last) in held.sort_values("min", kind="stable").iterrows()
    ]
    if not stays:
        return "No one place clearly holds most of the difference in any layer."
    return f"Most of the difference enters a layer {', and then '.join(stays)}."


@layers.figure
def layers_by_place(task_layers: DataFrame) -> Figure:
    table = _shares(task_layers).drop(columns="position")
    caption = (
        "Each cell is the state that enters a layer at one place, taken from the source and put into the base. Red "
        "means that the model then answers as it does after the source. "
        f"{sample_sizes(table, 'finding pairs')}."
    )
    if most := task_layers["left_out"].max():
        caption += f" Up to {most} pairs lack a place in one of their texts, and are left out there."
    chart = heatmap(table, "layer", "place", "share of the whole change")
    return Figure("task-layers", "Layers against places", caption, table, chart)


experiment = Experiment("task-attention", "Attention", "Where do those heads look?", needs_skill=True)
_NAMED = 4
_SHARE = "share of its attention"


def _confirmed(heads: Heads) -> list[str]:
    if not (found := heads.reliable() + heads.reliable(opposing=True)):
        raise NoEvidence("No head held up on fresh pairs.")
    return found


@experiment.table(cost=6)
def task_places(study: Source, heads: Heads, pairs: int) -> DataFrame:
    return study.patch(study.draw("find", pairs // 2), _confirmed(heads), by_place=True)


@experiment.table(method="Each confirmed head's attention was read from the place at which patching it mattered most.")
def task_attention(study: Source, heads: Heads, pairs: int, task_places: DataFrame) -> DataFrame:
    """Return each head's `weight` on each token of each source, `from` the last token of the head's place."""
    model = study.model
    task = study.draw("test", pairs)
    found = _confirmed(heads)
    acting = task_places.pivot_table("effect", "component", "place", "sum").abs().idxmax(axis=1)
    texts = zip(task.pairs, model.places(task), model.attention(task, found), strict=True)
    rows = []
    for number, (pair, places, patterns) in enumerate(texts):
        names = {at: name for name, own in places.items() for at in own if name != "changed"}
        # A head with nothing to fetch often rests on the first token, so outside a span that is a place of its own.
        names[0] = names[0].replace("start", "first token")
        about = {"pair": number, "base": pair.base, "source": pair.source, "group": pair.group}
        tokens = model.tokens(pair.source, bos=task.bos)
        for head, pattern in zip(found, patterns, strict=True):
            for query in places.get(acting[head], [])[-1:]:
                rows += [
                    about
                    | {"head": head, "from": acting[head], "position": at, "token": token, "place": names[at]}
                    | {"weight": weight}
                    for at, (token, weight) in enumerate(zip(tokens, pattern[query].tolist(), strict=True))
                ]
    table = DataFrame(rows)
    order = table.groupby("place")["position"].mean().rank(method="first").astype(int) - 1
    return table.assign(rank=table["place"].map(order))


def _labelled(rows: DataFrame) -> DataFrame:
    return rows.assign(looking=rows["head"] + " from “" + rows["from"] + "”")


def _by_place(rows: DataFrame) -> DataFrame:
    keys = ["head", "from", "looking", "rank", "place"]
    weights = _labelled(rows).groupby([*keys, "pair"], sort=False)["weight"].sum()
    return summarise(weights.reset_index(), keys, "weight", Estimate.share)


@experiment.finding
def most_looked_at(task_attention: DataFrame) -> str:
    table = _by_place(task_attention)
    most = table.loc[table.groupby("head", sort=False)["value"].idxmax()].head(_NAMED)
    looks = [f"{row.looking} at “{row.place}” ({Estimate(*row[-4:]).percent()})" for row in most.itertuples()]
    return f"After the source, the first confirmed heads look most as follows: {'; '.join(looks)}."


@experiment.figure
def attention_maps(task_attention: DataFrame) -> Iterator[Figure]:
    table = _by_place(task_attention)
    order = list(table["looking"].unique())
    table = table.sort_values("rank", kind="stable")
    caption = (
        "Each head looks from the place where patching it matters most. Attention shows where a head could read, and "
        f"not that it uses what is there. {sample_sizes(table, 'test sources')}."
    )
    chart = heatmap(table, "place", "looking", _SHARE, y_order=order)
    yield Figure("task-attention", "What the heads attend to", caption, table.drop(columns=["rank", "looking"]), chart)
    rows = _labelled(task_attention[task_attention["pair"] == task_attention["pair"].iloc[0]])
    # Tokens repeat, so each label starts with its position.
    labels = rows["position"].astype(str) + " " + rows["token"].str.replace(r"\s", "␣", regex=True)
    chart = heatmap(rows.assign(token=labels, value=rows["weight"], n=1), "token", "looking", _SHARE, about=["place"])
    table = rows[["head", "from", "position", "token", "place", "weight"]]
    yield Figure("task-example", "The same on one text", f"The text is “{rows['source'].iloc[0]}”.", table, chart)
