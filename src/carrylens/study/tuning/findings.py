"""The findings of a tuning in plain sentences, computed from its tables. Brackets hold 95% intervals."""

from collections.abc import Iterator, Sequence

from carrylens.heads import Head
from carrylens.study.evidence import lead_head
from carrylens.study.folder import Record
from carrylens.study.intervals import mean, proportion
from carrylens.study.tuning import evidence
from carrylens.study.tuning.evidence import DEEP, after, before, candidates, trained_depth


def findings(record: Record) -> list[str]:
    parts = (_training, _lengths, _depths, _circuit, _staircase, _cost)
    return [sentence for part in (parts if "behaviour" in record.tables else parts[:1]) for sentence in part(record)]


def names(heads: Sequence[Head]) -> str:
    return ", ".join(map(str, heads))


def _training(record: Record) -> Iterator[str]:
    if not (rows := after(record).rows("held_out")).empty:
        yield (
            f"After {record.manifest['steps']:,} steps on sums of up to {record.manifest['training']['max_digits']} "
            f"digits and depth {trained_depth(record)}, {proportion(rows['whole_answer']).percent()} of held-out sums "
            "of that kind are right."
        )


def _lengths(record: Record) -> Iterator[str]:
    changes = [
        f"at {width} digits from {before(record).rows('answers', width=width)['whole_answer'].mean():.0%} to "
        f"{proportion(rows['whole_answer']).percent()}"
        for width, rows in after(record).rows("answers").groupby("width")
    ]
    yield f"On uniform sums, whose chains may be deeper, whole answers go {', and '.join(changes)}."


def _depths(record: Record) -> Iterator[str]:
    rows, depth = after(record).rows("behaviour"), trained_depth(record)
    seen, unseen = rows[rows["depth"] <= depth], rows[rows["depth"] > depth]
    cells = {f"{kind}{at}": proportion(part) for (kind, at), part in seen.groupby(["kind", "depth"])["first_digit"]}
    worst = min(cells, key=cells.__getitem__)
    sentence = (
        f"At {rows['width'].iloc[0]} digits the first digit is right in {proportion(seen['first_digit']).percent()} of "
        f"problems of the trained depths; the lowest is {worst}, at {cells[worst].percent()}."
    )
    if not unseen.empty:
        sentence += f" Beyond them it is {proportion(unseen['first_digit']).percent()}, where a guess gets 50%."
    yield sentence


def _circuit(record: Record) -> Iterator[str]:
    stage = after(record)
    if not (tried := candidates(stage, "target")):
        return
    targets = evidence.target_heads(stage)
    figures = "; ".join(
        f"{head} gives a column {evidence.following(stage, head).points()} of its attention to digits when that column "
        f"decides, and its patch moves the carry by {evidence.deep_effect(stage, head).points()}"
        for head in targets or tried[:1]
    )
    if not targets:
        yield f"No Target head was found at depth {DEEP} or beyond, and so no Detection head. The nearest: {figures}."
        return
    untuned = evidence.target_heads(before(record))
    yield (
        f"Target heads were found: {figures}. Tuning changed the attention figure of {targets[0]} by "
        f"{evidence.following_gained(record, targets[0]).points()}. The same search in the untuned model finds "
        f"{names(untuned) or 'none'}."
    )
    if (share := evidence.disruption(stage)) is not None:
        found = "Detection heads were found" if evidence.detection_heads(stage) else "No Detection head was confirmed"
        yield (
            f"{found}: cutting the edges within each column in {names(candidates(stage, 'detection'))} takes "
            f"{share.percent()} of the Target heads' attention off the deciding column, beyond what a random cut does."
        )


def _staircase(record: Record) -> Iterator[str]:
    def score(stage: Record) -> str:
        if (head := lead_head(stage)) is None:
            return "there is no reliable head"
        share = mean(stage.rows("staircase", head=str(head), offset=1)["share"])
        return f"{head} leads, with {share.percent()} of its attention to digits on the next column"

    yield f"At depth 1, before tuning {score(before(record))}; after it {score(after(record))}."


def _cost(record: Record) -> Iterator[str]:
    first, last = (stage.rows("prose")["loss"].to_numpy() for stage in (before(record), after(record)))
    rise = mean(last - first)
    yield (
        f"On {rise.n} passages of ordinary text the loss goes from {first.mean():.2f} to {last.mean():.2f} nats a "
        f"token, a change of {rise.value:+.2f} [{rise.low:+.2f}, {rise.high:+.2f}]."
    )
