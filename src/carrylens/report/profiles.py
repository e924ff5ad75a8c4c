"""A part's profile in words and as a chart. It describes the part on some texts, and tests no hypothesis."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import altair as alt
import pandas as pd
from pandas import DataFrame
from pandas.api.types import is_integer_dtype, is_numeric_dtype

from carrylens.report.drawing import BLUE, RED, Figure, data, dots, heatmap, sample_sizes
from carrylens.report.export import export
from carrylens.storage import check_not_an_input
from carrylens.study.intervals import Estimate, summarise

_TEXTS_LISTED = 3
_TOKENS_LISTED = 5
_MOST_VALUES = 24
_LONGEST_PERIOD = 10
# As shares of the variance: what one column must explain to be followed alone, and what their sum must.
_ALONE = 0.8
_ENOUGH = 0.5
# A ramp and a step each explain much of the other, so one must lead by so much.
_CLEAR_LEAD = 0.1
# A head promotes or suppresses the token that it looks at if it moves that logit by more than this.
_MOVES = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """What one part responds to, and what it promotes, from its `rows` and `by` one or two of their columns.

    `frame` has a row for each text, and `tokens` those whose logits the part moves most.
    """

    rows: DataFrame
    by: Sequence[str] = ()
    _inputs: tuple[Path, ...] = ()

    @property
    def part(self) -> str:
        return self.rows["part"].iloc[0]

    @cached_property
    def frame(self) -> DataFrame:
        texts = self.rows.dropna(subset="activity").dropna(axis="columns", how="all")
        return texts.assign(**{name: texts[name].convert_dtypes() for name in self.by})

    @property
    def tokens(self) -> DataFrame:
        return self.rows.reindex(columns=["token", "logit"]).dropna()

    @cached_property
    def explained(self) -> dict[str, float]:
        """Return the share of the activity's variance that each column explains.

        Two columns of whole numbers also have their `sum`, that sum modulo each period, a `ramp`, and each step in it.
        """
        groupings = {name: self.frame[name] for name in self.by}
        if len(self.by) < 2 or not all(map(is_integer_dtype, groupings.values())):
            return {name: self._share_of(own) for name, own in groupings.items()}
        sums = self._sums
        # A period must come round nearly twice, or it would only be the sum by another name.
        periods = range(2, min(_LONGEST_PERIOD, (sums.nunique() + 1) // 2) + 1)
        groupings |= {"sum": sums, **{f"period {each}": sums % each for each in periods}}
        groupings |= {f"step at {each}": sums >= each for each in sorted(set(sums))[1:]}
        ramp = self.frame["activity"].corr(sums) ** 2 if self.frame["activity"].std() and sums.std() else 0.0
        return {name: self._share_of(own) for name, own in groupings.items()} | {"ramp": float(ramp)}

    @property
    def shape(self) -> str | None:
        """Return the one key of `explained` that describes the activity, if any does."""
        shares = self.explained
        if alone := [name for name in self.by if shares[name] > _ALONE]:
            return max(alone, key=shares.__getitem__)
        if shares.get("sum", 0) < _ENOUGH:
            return None
        step = max((name for name in shares if name.startswith("step at")), key=shares.__getitem__)
        periods = {name: share for name, share in shares.items() if name.startswith("period") and self._recurs(name)}
        if (best := max(periods.values(), default=0)) > _ALONE * shares["sum"]:
            # A period's multiples explain as much as it does.
            return next(name for name in periods if periods[name] > best - _CLEAR_LEAD / 2)
        ahead, behind = sorted((step, "ramp"), key=shares.__getitem__, reverse=True)
        return ahead if shares[ahead] > max(_ENOUGH, shares[behind] + _CLEAR_LEAD) else "sum"

    @property
    def sentences(self) -> list[str]:
        return [*self._on_the_columns(), *self._on_texts(), *self._on_tokens(), "This is a description, and no test."]

    @property
    def chart(self) -> Any:
        """Return the activity and the tokens, as an Altair chart."""
        return self.figure().themed

    def figure(self, name: str = "profile") -> Figure:
        """Return the profile as a figure of that name, for a page."""
        activity, table = self._activity()
        tokens = alt.Chart(data(self.tokens.assign(token=self.tokens["token"].map(repr)))).mark_bar()
        tokens = tokens.encode(
            x=alt.X("logit:Q", title="direct effect on the logit"),
            y=alt.Y("token:N", sort=None, title=None),
            color=alt.condition("datum.logit > 0", alt.value(RED), alt.value(BLUE)),
            tooltip=["token", "logit"],
        )
        chart = alt.hconcat(activity, tokens.properties(width=160, height=260)).resolve_scale(color="independent")
        caption = f"{' '.join(self.sentences)} {sample_sizes(DataFrame({'n': [len(self.frame)]}), 'texts')}."
        return Figure(name, f"What {self.part} does", caption, table, chart)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the chart (.svg, .png, .pdf) or its table (.csv, .tex)."""
        check_not_an_input(Path(path), self._inputs)
        export(self.figure(), Path(path))

    def __repr__(self) -> str:
        return "\n".join(self.sentences)

    def _repr_html_(self) -> str:
        return self.figure().as_html()

    @property
    def _sums(self) -> pd.Series:
        return self.frame[list(self.by)].sum(axis="columns").astype(int)

    def _recurs(self, period: str) -> bool:
        """Say whether the mean activity at a sum comes again one period later. A peak at a single sum does not."""
        means = self.frame["activity"].groupby(self._sums).mean()
        now, later = means.align(means.set_axis(means.index - int(period.removeprefix("period "))), "inner")
        return bool(now.std() > 0 and later.std() > 0 and now.corr(later) > _ENOUGH)

    def _share_of(self, groups: pd.Series) -> float:
        """Return the share that the groups' means explain, less what so many groups would explain by chance."""
        activity = self.frame["activity"]
        freedom = len(activity) - groups.nunique()
        if not (freedom and activity.var() > 0):
            return 0.0
        left = (activity - activity.groupby(groups).transform("mean")).pow(2).sum() / freedom
        return max(0.0, float(1 - left / activity.var()))

    def _activity(self) -> tuple[Any, DataFrame]:
        frame = self.frame
        if not self.by:
            table = frame.loc[frame["activity"].abs().nlargest(2 * _TOKENS_LISTED).index, ["text", "token", "activity"]]
            shown = table.assign(label="…" + table["text"].str[-40:], value=table["activity"], low=None, high=None, n=1)
            return dots(shown, "label", None, "activity", shares=False, unit=".3~g", width=200), table
        # A chart reads a dot or a colon in a column's name as syntax.
        keys = [name if name.isidentifier() else f"column_{at + 1}" for at, name in enumerate(self.by)]
        frame = frame.assign(
            **{
                key: frame[name].fillna(-1 if is_numeric_dtype(frame[name]) else "")
                for key, name in zip(keys, self.by, strict=True)
            }
        )
        for key in keys:
            frame = frame[frame[key].isin(frame[key].value_counts().index[:_MOST_VALUES])]
        table = summarise(frame.sort_values(keys), keys, "activity", Estimate.mean)
        if len(keys) == 1:
            return dots(table, keys[0], None, "activity", shares=False, unit=".3~g", width=280), table
        return heatmap(table, keys[0], keys[1], "activity", unit=".3~g"), table

    def _on_the_columns(self) -> Iterator[str]:
        shares = self.explained
        if (share := self.frame.get("share_of_variance", pd.Series([1.0])).iloc[0]) < 1:
            yield f"The activity of {self.part} is along the direction that has {share:.0%} of its variance."
        if not shares:
            return
        named = {name: name for name in self.by} | {"sum": "their sum", "period 10": "the sum's last digit"}
        listed = ", ".join(f"{words} {shares[name]:.0%}" for name, words in named.items() if name in shares)
        shape = self.shape
        kinds = {"sum": "follows their sum", "ramp": "is a ramp in their sum", None: "has no simple shape in those"}
        does = f"follows {shape} alone" if shape in self.by else kinds.get(shape, f"has a {shape} in their sum")
        yield f"{self.part} {does.replace('period', 'period of')}. Of its variance, these explain: {listed}."

    def _on_texts(self) -> Iterator[str]:
        frame = self.frame
        if not frame["activity"].any():
            yield f"{self.part} is silent on all of these texts."
            return
        driving = frame.loc[frame["activity"].abs().nlargest(_TEXTS_LISTED).index]
        listed = "; ".join(f"{row.token!r} in {row.text[-80:]!r} ({row.activity:.3g})" for row in driving.itertuples())
        yield f"{self.part} is driven most at {listed}."
        if "looks_at" in frame:
            effect = Estimate.mean(frame["its_logit"])
            does = "promotes" if effect.low > _MOVES else "suppresses" if effect.high < -_MOVES else ""
            does = does or ("hardly moves" if max(-effect.low, effect.high) < _MOVES else "may or may not move")
            commonest = ", ".join(map(repr, frame["looks_at"].value_counts().index[:_TEXTS_LISTED]))
            yield (
                f"It gives the first token {frame['on_the_first'].mean():.0%} of its attention, and "
                f"{frame['weight'].mean():.0%} to the one that it looks at most beside that, such as {commonest}. It "
                f"{does} the token that it looks at, by {effect.value:+.2f} logits."
            )

    def _on_tokens(self) -> Iterator[str]:
        ranked = self.tokens.sort_values("logit", ascending=False)
        for does, own in {"promotes": ranked.query("logit > 0"), "suppresses": ranked.query("logit < 0")[::-1]}.items():
            if len(own):
                yield f"On average it {does} {', '.join(map(repr, own['token'][:_TOKENS_LISTED]))}."
