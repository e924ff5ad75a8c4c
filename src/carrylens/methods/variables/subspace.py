"""A learned subspace as a part of a model, and its file. No torch."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from carrylens.errors import CarrylensError
from carrylens.identity import Identity
from carrylens.sites import Component
from carrylens.storage import as_json, validated, write_atomically

SUFFIX = ".safetensors"
FILE = f"subspace{SUFFIX}"
_FORMAT = "1"


@dataclass(frozen=True, eq=False)
class Directions:
    """Orthonormal directions in the activation of one `component`."""

    component: str
    basis: Annotated[np.ndarray, "width rank"] = field(repr=False)

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def part(self) -> Component:
        return Component.parse(self.component)

    def __str__(self) -> str:
        return f"{self.component}[{self.rank}]"


@dataclass(frozen=True, eq=False)
class Subspace(Directions):
    """Directions in the `model` that they were learned on."""

    model: str
    identity: Identity = field(repr=False)

    def require_model(self, name: str, identity: Identity) -> None:
        if difference := self.identity.difference(identity):
            raise CarrylensError(
                f"The subspace was learned on {self.model}, and {name} is another model: {difference}. Run carrylens "
                "variable on this one."
            )

    def to_bytes(self) -> bytes:
        about = {"format": _FORMAT, "component": self.component, "model": self.model}
        return save(
            {"basis": np.ascontiguousarray(self.basis)}, about | {"identity": json.dumps(as_json(self.identity))}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Subspace":
        fix = "Give the subspace.safetensors that carrylens variable wrote"
        try:
            with safe_open(path, "numpy") as file:
                about = file.metadata() or {}
                basis = file.get_tensor("basis").astype(np.float32)
            if about["format"] != _FORMAT:
                raise CarrylensError(f"{path} is from a newer release. Upgrade carrylens.")
            identity = validated(about["identity"].encode(), Identity, path, fix)
            found = cls(about["component"], basis, about["model"], identity)
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise CarrylensError(f"Cannot read {path} as a subspace: {error}. {fix}.") from error
        if basis.ndim != 2 or not basis.size or not np.allclose(basis.T @ basis, np.eye(found.rank), atol=1e-3):
            raise CarrylensError(f"The basis in {path} is not orthonormal, so the file is damaged. {fix}.")
        return found


def as_subspace(given: object) -> Subspace | None:
    """Return none for the names of ordinary parts."""
    if isinstance(given, list | tuple) and len(given) == 1:
        given = given[0]
    if isinstance(given, str | os.PathLike) and os.fspath(given).endswith(SUFFIX):
        return Subspace.load(given)
    return given if isinstance(given, Subspace) else None
