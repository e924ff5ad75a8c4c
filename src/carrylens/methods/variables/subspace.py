"""A learned subspace as a part of a model, and its file. No torch."""

import json
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from carrylens.errors import CarrylensError
from carrylens.identity import Identity
from carrylens.sites import Component
from carrylens.storage import as_json, validated, write_atomically

SUFFIX = ".safetensors"
_FORMAT = "1"
# A vector lies in a span if less than this share of its length is left outside.
_DEPENDENT = 1e-4


@dataclass(frozen=True, eq=False)
class Directions:
    """Orthonormal directions in the activation of one `component`."""

    component: str
    basis: Annotated[np.ndarray, "width rank"] = field(repr=False)

    def __post_init__(self) -> None:
        basis = np.asarray(self.basis, np.float32)
        if basis.ndim != 2 or not np.allclose(basis.T @ basis, np.eye(basis.shape[1]), atol=1e-3):
            raise CarrylensError(
                f"The basis for {self.component} needs orthonormal columns. Give the file that carrylens variable "
                "wrote, or make a subspace of any vectors with model.subspace(component, vectors)."
            )
        object.__setattr__(self, "basis", basis)

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    @property
    def part(self) -> Component:
        return Component.parse(self.component, stars=True)

    def __str__(self) -> str:
        return f"{self.component}[{self.rank}]"


@dataclass(frozen=True, eq=False)
class Subspace(Directions):
    """Directions in one `model`, which `variable` has learned or `Model.subspace` has made."""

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
        if not found.rank:
            raise CarrylensError(f"The basis in {path} is empty, so the file is damaged. {fix}.")
        return found


def orthonormal(vectors: Annotated[np.ndarray, "width count"]) -> Annotated[np.ndarray, "width rank"]:
    """Return a basis of the vectors' span by Gram and Schmidt's method, so that the first keeps its direction."""
    basis = vectors[:, :0].astype(np.float64)
    for vector in vectors.T.astype(np.float64):
        rest = vector - basis @ (basis.T @ vector)
        if np.linalg.norm(rest) > _DEPENDENT * np.linalg.norm(vector):
            basis = np.column_stack([basis, rest / np.linalg.norm(rest)])
    return basis


def names_and_subspaces(given: Any) -> tuple[list[Any], list[Subspace]]:
    """Sort a call's parts into names and subspaces. A subspace may be given by its file."""
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    listed = [Subspace.load(each) if _is_a_file(each) else each for each in ([given] if is_one else given)]
    names = [each for each in listed if not isinstance(each, Subspace)]
    words = [word for name in names for word in (name.replace(",", " ").split() if isinstance(name, str) else [name])]
    return words, [each for each in listed if isinstance(each, Subspace)]


def _is_a_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.fspath(given).endswith(SUFFIX)


def by_part(subspaces: Sequence[Subspace], wholes: Collection[Component] = ()) -> dict[Component, Subspace]:
    """Join the subspaces of each part into their span. Those of parts that are taken whole are left out."""
    joined: dict[Component, Subspace] = {}
    for subspace in subspaces:
        if (first := joined.get(subspace.part)) is not None:
            first.require_model(subspace.model, subspace.identity)
            subspace = replace(first, basis=orthonormal(np.hstack([first.basis, subspace.basis])))
        joined[subspace.part] = subspace
    return {part: own for part, own in joined.items() if part not in wholes}


def labelled(subspaces: Sequence[Subspace]) -> dict[str, Subspace]:
    """Return the subspaces by name. The second of one component and rank is `L8RES[1] (2)`."""
    found: dict[str, Subspace] = {}
    for at, subspace in enumerate(subspaces):
        earlier = list(map(str, subspaces[:at])).count(str(subspace))
        found[f"{subspace} ({earlier + 1})" if earlier else str(subspace)] = subspace
    return found
