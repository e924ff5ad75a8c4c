"""Where a calibration keeps its finished steps, so that a second run goes on from them."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from carrylens.storage import write_atomically

SUFFIX = ".safetensors"


class Checkpoints:
    """Tensors by name. The file names hash `identity`, so the steps of other settings or weights are never read."""

    def __init__(self, folder: Path | None, identity: object) -> None:
        self._folder = folder
        self._identity = identity
        self._in_memory: dict[str, bytes] = {}

    def read(self, name: str) -> dict[str, Tensor] | None:
        """Return a stored step, or none for a step that is missing or damaged, which is then done again."""
        try:
            return load(
                self._in_memory[name] if self._folder is None else (self._folder / self._file(name)).read_bytes()
            )
        except (KeyError, OSError, SafetensorError):
            return None

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        content = save({key: tensor.contiguous() for key, tensor in tensors.items()})
        if self._folder is None:
            self._in_memory[name] = content
        else:
            write_atomically(self._folder / self._file(name), content)

    def remember(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        if (saved := self.read(name)) is None:
            self.write(name, saved := {"value": compute()})
        return saved["value"]

    def _file(self, name: str) -> str:
        return hashlib.sha256(repr((self._identity, name)).encode()).hexdigest()[:16] + SUFFIX


def discard(folder: Path, *others: str) -> None:
    """Remove the checkpoints and the `others` named, then the folder if nothing else is in it."""
    for file in (*folder.glob(f"{'[0-9a-f]' * 16}{SUFFIX}*"), *(folder / name for name in others)):
        file.unlink(missing_ok=True)
    if not any(folder.iterdir()):
        folder.rmdir()
