"""llama.cpp's own logits, through its C library: its programs report only part of a window."""

import ctypes
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_float, c_int8, c_int32, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.peer_process import CannotRun


class _Parameters(ctypes.Structure):
    """Room for llama_model_params or llama_context_params."""

    _fields_ = (("words", c_uint32 * 256),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
        ("all_pos_0", c_int32),  # these three are ik_llama.cpp's alone
        ("all_pos_1", c_int32),
        ("all_seq_id", c_int32),
    )


_Logger = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "llama_log_set": (None, [_Logger, c_void_p]),
    "llama_model_default_params": (_Parameters, []),
    "llama_context_default_params": (_Parameters, []),
    "llama_model_load_from_file": (c_void_p, [c_char_p, _Parameters]),
    "llama_init_from_model": (c_void_p, [c_void_p, _Parameters]),
    "llama_set_n_threads": (None, [c_void_p, c_int32, c_int32]),
    "llama_decode": (c_int32, [c_void_p, _Batch]),
    "llama_get_logits": (POINTER(c_float), [c_void_p]),
    "llama_free": (None, [c_void_p]),
    "llama_free_model": (None, [c_void_p]),
}


def llama_logits(
    programs: Path,
    gguf_file: Path,
    windows: list[list[int]],
    vocab_size: int,
    threads: int,
    fork: bool,
) -> Iterator[NDArray[np.float32]]:
    """One [tokens, vocab] array for each window, by default settings. `fork` is ik_llama.cpp."""
    llama = ctypes.CDLL(str(programs / "libllama.so"))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    log: list[bytes] = []
    logger = _Logger(lambda _level, text, _user: log.append(text))

    def require(succeeded: object) -> None:
        if not succeeded:
            raise CannotRun(f"llama.cpp said: {b''.join(log[-3:]).decode(errors='replace')}")

    llama.llama_log_set(logger, None)
    llama.llama_backend_init()
    model = context = None
    try:
        model = llama.llama_model_load_from_file(
            bytes(gguf_file), llama.llama_model_default_params()
        )
        require(model)
        parameters = llama.llama_context_default_params()
        n_ctx = 1 if fork else 0  # the fork has a seed first; n_batch comes next in both
        parameters.words[n_ctx] = parameters.words[n_ctx + 1] = max(map(len, windows))
        for window in windows:
            llama.llama_free(context)  # the two libraries have no call in common to clear one
            context = llama.llama_init_from_model(model, parameters)
            require(context)
            llama.llama_set_n_threads(context, threads, threads)
            count = len(window)
            tokens, wanted = (c_int32 * count)(*window), (c_int8 * count)(*[1] * count)
            batch = _Batch(count, tokens, logits=wanted, all_pos_1=1)
            require(llama.llama_decode(context, batch) == 0)
            yield np.ctypeslib.as_array(llama.llama_get_logits(context), (count, vocab_size)).copy()
    finally:
        llama.llama_free(context)
        llama.llama_free_model(model)
        llama.llama_log_set(_Logger(), None)
