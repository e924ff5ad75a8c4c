"""How a number's digits are written in a prompt, and what each token then holds."""

import re
from dataclasses import dataclass
from typing import Literal

from carrylens.arithmetic.problem import split_digits

SpellingName = Literal["auto", "written", "spaced", "commas"]
_NAMES = {"written": "as written", "spaced": "with spaces between the digits", "commas": "with commas"}
_SEPARATORS = {"written": ("", 1), "spaced": (" ", 1), "commas": (",", 3)}


@dataclass(frozen=True)
class Spelling:
    """Each token holds `group` digits. If it is not `regular`, tokens hold any number, and there are no columns."""

    name: str = "written"
    group: int = 1
    regular: bool = True

    def spell(self, number: str) -> str:
        separator, size = _SEPARATORS[self.name]
        digits = number.removeprefix("-")
        return number[: -len(digits)] + separator.join(split_digits(digits, size))

    def read(self, text: str) -> str:
        """What a model wrote, without this spelling's spaces. Commas are read under any spelling."""
        return re.sub(r"(?<=[-0-9]) (?=[0-9]|$)", "", text) if self.name == "spaced" else text

    def __str__(self) -> str:
        held = "one digit" if self.group == 1 else f"{self.group} digits"
        return f"{_NAMES[self.name]}; {f'a column is a token of {held}' if self.regular else 'tokens are irregular'}"
