"""The folder of a training run's checkpoints. No torch.

The Trainer writes a checkpoint file by file, so one counts only once its held-out scores stand beside it.
"""

import json
import os
import shutil
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from carrylens.errors import CarrylensError
from carrylens.storage import Shape, validated, write_atomically

_SCORES = "held_out.json"
# Needed only to go on training, and twice the size of the weights.
_OPTIMIZER_FILES = ("optimizer*", "pytorch_model_fsdp*")
_NOT_THE_MODEL = ("optimizer", "pytorch_model_fsdp", "scheduler", "scaler", "rng_state", "trainer_", "training_args")


@dataclass
class _Score:
    step: int
    x: str
    y: str
    first_digit: bool
    whole_answer: bool


@dataclass
class _Step:
    step: int
    loss: float
    learning_rate: float


@dataclass
class _TrainerState:
    log_history: list[_Step]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    @property
    def steps(self) -> list[int]:
        """Return the steps of the whole checkpoints, in order."""
        return sorted(int(file.parent.name.rpartition("-")[2]) for file in self.folder.glob(f"checkpoint-*/{_SCORES}"))

    def to_resume(self) -> Path | None:
        """Return the last checkpoint.

        Without its optimizer, the Trainer would silently start Adam and the schedule again.
        """
        if not self.steps:
            return None
        path = self.path(self.steps[-1])
        optimizer = next(path.glob("optimizer*"), path / "optimizer.pt")
        archives = [optimizer, path / "scheduler.pt", *path.glob("rng_state*")]
        damaged = [file for file in archives if not (file.is_dir() or zipfile.is_zipfile(file))]
        if damaged:
            raise CarrylensError(
                f"Training cannot go on from {path}: {damaged[0].name} is missing or damaged. Put it back, or remove "
                f"{self.folder} to train from the start."
            )
        # Read now, so that damage shows before more training and not after it.
        self.scores()
        self.losses()
        return path

    def complete(self, step: int, scores: list[dict[str, Any]]) -> None:
        for file in self.path(step).iterdir():
            if file.is_file():
                with file.open("rb+") as opened:
                    os.fsync(opened.fileno())
        write_atomically(self.path(step) / _SCORES, json.dumps(scores))
        for earlier in self.steps[:-1]:
            self.drop_optimizer(earlier)

    def drop_optimizer(self, step: int) -> None:
        for file in (file for pattern in _OPTIMIZER_FILES for file in self.path(step).glob(pattern)):
            shutil.rmtree(file) if file.is_dir() else file.unlink()

    def scores(self) -> list[dict[str, Any]]:
        return [asdict(row) for step in self.steps for row in self._read(step, _SCORES, list[_Score])]

    def losses(self) -> list[dict[str, Any]]:
        return list(map(asdict, self._read(self.steps[-1], "trainer_state.json", _TrainerState).log_history))

    def _read(self, step: int, name: str, shape: type[Shape]) -> Shape:
        file = self.path(step) / name
        return validated(
            file.read_bytes() if file.exists() else b"", shape, file, f"Put it back, or remove {self.folder}"
        )

    def publish(self, out: Path) -> None:
        """Put the last model in `out`. Its config comes last, so that a folder which loads is whole."""
        files = [file for file in self.path(self.steps[-1]).iterdir() if file.name != _SCORES]
        for file in sorted(files, key=lambda file: file.name == "config.json"):
            if file.is_file() and not file.name.startswith(_NOT_THE_MODEL):
                (out / file.name).unlink(missing_ok=True)
                try:
                    os.link(file, out / file.name)
                except OSError:
                    shutil.copy(file, out / file.name)

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
