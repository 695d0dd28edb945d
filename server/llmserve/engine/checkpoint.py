"""Reads safetensors a few rows at a time. The library's NumPy loader cannot read bfloat16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmserve.engine.arrays import Floats, from_bfloat16
from llmserve.hub import weight_files
from llmserve_planner.errors import LlmserveError

_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


@dataclass(frozen=True)
class Tensor:
    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, start: int = 0, stop: int | None = None) -> Floats:
        """Like tensor[start:stop]."""
        wanted = range(self.shape[0])[start:stop]
        stored, width = np.dtype(_STORED_AS[self.dtype]), math.prod(self.shape[1:])
        offset = self.offset + wanted.start * width * stored.itemsize
        raw = np.fromfile(self.path, stored, len(wanted) * width, offset=offset)
        values = from_bfloat16(raw) if self.dtype == "BF16" else raw.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise LlmserveError(
                f"{self.name} in {self.path} holds NaN or infinity. Download or save it again."
            )
        return values.reshape(len(wanted), *self.shape[1:])


class Checkpoint:
    def __init__(self, model_dir: Path) -> None:
        self.model_dir = model_dir
        self._tensors = {t.name: t for path in weight_files(model_dir) for t in _read_header(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise LlmserveError(
                f"The weights in {self.model_dir} lack {name}. Download the model again, "
                "or use --backend torch if it is not a Llama-style causal model."
            )
        if tensor.dtype not in _STORED_AS:
            raise LlmserveError(
                f"{name} in {tensor.path} is stored as {tensor.dtype}. "
                "Use the model's unquantised checkpoint."
            )
        if tensor.shape != shape:
            raise LlmserveError(
                f"{name} in {tensor.path} has shape {tensor.shape}, but config.json implies "
                f"{shape}. Use the config that belongs to these weights."
            )
        return tensor

    def optional(self, name: str, size: int) -> Floats | None:
        return self.tensor(name, size).rows() if name in self else None


def _read_header(path: Path) -> list[Tensor]:
    size = path.stat().st_size
    damaged = LlmserveError(f"{path} is cut short or damaged. Delete it and download it again.")
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > size:
            raise damaged
        try:
            entries = json.loads(file.read(start - 8))
            entries.pop("__metadata__", None)
            if any(start + entry["data_offsets"][1] > size for entry in entries.values()):
                raise damaged
            return [
                Tensor(name, path, start + e["data_offsets"][0], e["dtype"], tuple(e["shape"]))
                for name, e in entries.items()
            ]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged from None
