"""The table of token embeddings."""

from collections.abc import Iterator

from llmserve.engine.arrays import Bytes, Floats, from_bfloat16, to_bfloat16
from llmserve.engine.linear import Chunks
from llmserve.engine.packing import Packer, unpack_int8
from llmserve.engine.weight_file import WeightFile, WeightWriter


def write_embedding(
    writer: WeightWriter, weights: str, chunks: Chunks, tied_head_scale: Floats | None
) -> None:
    """Beside int4 weights a bf16 table would be a large share of the bytes, for no gain.

    There it is int8, and a tied one is read out of the head.
    """
    row_scales = []

    def strips() -> Iterator[Bytes]:
        for chunk in chunks():
            packed, row_scale = Packer("int8", chunk)(chunk)
            row_scales.append(row_scale)
            yield packed

    if weights != "int4":
        writer.write_parts("embedding", map(to_bfloat16, chunks()))
    elif tied_head_scale is not None:
        writer.write("head.column_scale", tied_head_scale)
    else:
        writer.write_parts("embedding.weights", strips())
        writer.write_parts("embedding.row_scale", row_scales)


class Embedding:
    def __init__(self, file: WeightFile, width: int) -> None:
        self._width = width
        self._table = file.get("embedding")
        if self._table is None:
            column_scale = file.get("head.column_scale")
            name = "embedding" if column_scale is None else "head"
            self._packed = file[f"{name}.weights"], file[f"{name}.row_scale"]
            self._column_scale = 1.0 if column_scale is None else column_scale

    def rows(self, tokens: list[int]) -> Floats:
        if self._table is not None:
            return from_bfloat16(self._table[tokens])
        return unpack_int8(*self._packed, tokens)[:, : self._width] * self._column_scale
