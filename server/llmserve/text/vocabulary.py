"""The bytes that each token stands for."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from llmserve_planner.errors import LlmserveError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN_STEPS = {"ByteLevel", "Replace", "Metaspace", "ByteFallback", "Fuse", "Strip"}


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 upwards."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + rank): byte for rank, byte in enumerate(others)
    }


_ALPHABET = _byte_level_alphabet()


class Vocabulary(dict[int, bytes]):
    """Maps a token id to its bytes. It fills as tokens are met, so that start-up is quick."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        decoder = tokenizer.decoder
        steps = _steps(json.loads(decoder.__getstate__())) if decoder else [{"type": "none"}]
        kinds = {step["type"] for step in steps}
        if unknown := sorted(kinds - _KNOWN_STEPS):
            raise LlmserveError(
                f"This model's tokenizer has a decoder of type {unknown[0]}. "
                "Serve a model with a byte-level BPE or SentencePiece tokenizer."
            )
        self._tokenizer = tokenizer
        self._byte_level = "ByteLevel" in kinds
        self._byte_fallback = "ByteFallback" in kinds
        self._space_mark = "▁" if kinds & {"Replace", "Metaspace"} else " "
        added = tokenizer.get_added_tokens_decoder()
        self.control_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        self.pads_start = any(
            step.get("start") or step.get("prepend_scheme", "never") != "never" for step in steps
        )
        if self._byte_level:  # added tokens are stored as plain text, not in the byte alphabet
            self.update({token_id: token.content.encode() for token_id, token in added.items()})

    def __missing__(self, token_id: int) -> bytes:
        # A model's output layer is often padded beyond the tokenizer's last id.
        spelling: str = self._tokenizer.id_to_token(token_id) or ""
        if self._byte_level and all(letter in _ALPHABET for letter in spelling):
            piece = bytes(_ALPHABET[letter] for letter in spelling)
        elif self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            piece = bytes.fromhex(byte[1])
        else:
            piece = spelling.replace(self._space_mark, " ").encode()
        self[token_id] = piece
        return piece

    def label(self, token_id: int) -> str:
        """A token as log-probabilities name it. Part of a character is spelt out in bytes."""
        piece = self[token_id]
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _steps(inner)]
