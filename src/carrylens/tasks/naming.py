"""Which of a file's columns holds the base, the source, the target and the foil."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from carrylens.errors import CarrylensError
from carrylens.tasks.files.entries import Unreadable
from carrylens.tasks.task import plain


class Names(NamedTuple):
    """One tool's names for the four columns."""

    base: tuple[str, ...]
    source: tuple[str, ...]
    target: tuple[str, ...] = ()
    foil: tuple[str, ...] = ()


ROLES = Names._fields
SENTENCES = Names(("sentence_bad",), ("sentence_good",))
# The clean text is the one whose answer a patch should bring out, so it is the source.
_KNOWN = (
    Names(("base",), ("source",), ("target",), ("foil",)),
    Names(("corrupted", "corrupt"), ("clean",), ("answers", "answer"), ("wrong_answers", "wrong_answer")),
    SENTENCES,
)


@dataclass(frozen=True)
class Naming:
    """The user's `columns`, in the order of the roles, or else the names that other tools use."""

    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.columns) not in (0, 2, 3, 4) or len(set(map(plain, self.columns))) < len(self.columns):
            raise CarrylensError(
                "--columns takes the names of two to four different columns, in the order BASE SOURCE TARGET FOIL."
            )

    @property
    def _candidates(self) -> Sequence[Names]:
        return [Names(*((plain(name),) for name in self.columns))] if self.columns else _KNOWN

    def is_text(self, name: object) -> bool:
        return any(plain(name) in own for names in self._candidates for own in names)

    def is_header(self, present: Iterable[Any]) -> bool:
        return bool(self._whole(present))

    def by_role(self, present: Sequence[Any]) -> dict[str, str]:
        """Names with both texts come first, so that a column of notes called `source` is not taken for one."""
        names = list(map(plain, present))
        whole = self._whole(present)
        if not whole or not set(map(plain, self.columns)) <= set(names):
            raise Unreadable(self.lacking(present))
        if len(whole) > 1:
            both = " and ".join(f"{each.base[0]} with {each.source[0]}" for each in whole)
            raise Unreadable(f"has both {both}. Name the two that are the texts, with --columns.")
        columns: dict[str, str] = {}
        # If only the texts are named, the answers may still have their usual names.
        usual = _KNOWN if len(self.columns) == 2 else ()
        for role in ROLES:
            for candidate in (*whole, *self._candidates, *usual):
                # The reader numbers a column whose name is taken, as in `target (5)`.
                wanted = getattr(candidate, role)
                found = [name for name in names if name in wanted or name.rpartition(" (")[0] in wanted]
                found = [name for name in found if name not in columns.values()]
                if len(found) > 1:
                    raise Unreadable(f"has two columns for its {role}: {found[0]} and {found[1]}. Rename one of them.")
                if found:
                    columns[role] = found[0]
                    break
        return columns

    def lacking(self, present: Iterable[Any]) -> str:
        """Return the end of a sentence on a file or a row."""
        has = ", ".join(repr(str(name)[:40]) for name in list(present)[:20])
        if missing := [name for name in self.columns if plain(name) not in map(plain, present)]:
            return f"has no column {missing[0]!r}. Its columns are {has}. Choose --columns among those."
        return (
            f"does not say which text is the base, and which the source. Its columns are {has}. Name them with "
            "--columns BASE SOURCE TARGET FOIL, where the target is the source's answer, and the foil the base's."
        )

    def _whole(self, present: Iterable[Any]) -> list[Names]:
        names = set(map(plain, present))
        return [each for each in self._candidates if names & set(each.base) and names & set(each.source)]
