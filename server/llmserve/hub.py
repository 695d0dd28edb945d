"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import errno
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llmserve_planner.errors import LlmserveError

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
_WEIGHTS = "model.safetensors"
_TOKENIZER = "tokenizer.json"
_SMALL_FILES = [
    _CONFIG,
    _INDEX,
    _TOKENIZER,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
]
_TIMEOUT_S = 30
_USE_ORIGINAL = "Use the model's original repository, with config.json and safetensors weights."


def cache_dir() -> Path:
    """Where llmserve keeps what it derives from models. Downloads stay in the hub's own cache."""
    if chosen := os.environ.get("LLMSERVE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmserve"


def local_path(model: str) -> Path | None:
    """The absolute path of a model given as a folder or a config file; None for a hub id."""
    if model.lower().endswith(".gguf"):
        raise LlmserveError(f"{model} is a GGUF file, which no back end reads. {_USE_ORIGINAL}")
    try:
        path = Path(model).expanduser()
        if model and path.exists():
            # A file is not resolved: in a hub snapshot, it is a link to a blob in another folder.
            if path.name == _CONFIG or path.suffix == ".safetensors":
                return path.parent.resolve()
            return path.resolve() if path.is_dir() else path.absolute()
    except (OSError, RuntimeError) as error:
        raise LlmserveError(f"Cannot look at {model} ({error}). Check the path.") from error
    if model.startswith(("/", ".", "~")) or model.endswith(".json"):
        raise LlmserveError(f"{model} does not exist. Give a model's folder or its hub id.")
    return None


def fetch_config(model: str) -> dict[str, Any]:
    """The model's config, without its weights."""
    path = local_path(model) or _cached_folder(model)
    if path is None:
        from huggingface_hub import hf_hub_download

        with _explained(model):
            path = Path(hf_hub_download(model, _CONFIG))
    if path.is_dir():
        if not (path / _CONFIG).exists():
            kind = "GGUF files, which no back end reads" if any(path.glob("*.gguf")) else None
            raise LlmserveError(f"{model} has {kind or f'no {_CONFIG}'}. {_USE_ORIGINAL}")
        path /= _CONFIG
    elif path.suffix in (".bin", ".pt", ".pth"):
        raise LlmserveError(f"{model} is a pickle, which is never read. {_USE_ORIGINAL}")
    return _read_json(path)


def fetch_model(model: str) -> Path:
    """A folder with the config, tokenizer and safetensors. A cached model needs no network."""
    if folder := local_path(model):
        if not folder.is_dir():
            raise LlmserveError(
                f"{model} is a config alone, which is enough to plan but not to serve. "
                "Give the model's folder or its hub id."
            )
    else:
        folder = _cached_folder(model)
        if folder is None or _missing_files(folder):
            folder = _download(model)
    if missing := _missing_files(folder):
        raise _lacks(model, missing)
    return folder


def local_model(model: str) -> Path | None:
    """What `fetch_model` would return, if that needs no download."""
    folder = local_path(model) or _cached_folder(model)
    return folder if folder and folder.is_dir() and not _missing_files(folder) else None


def _lacks(model: str, missing: list[str]) -> LlmserveError:
    if _WEIGHTS in missing:
        remedy = (
            "Only safetensors weights are read, never pickles (.bin, .pt) or GGUF: use a copy of "
            "the model that has them, or save one with transformers' save_pretrained()."
        )
    elif missing == [_TOKENIZER]:
        remedy = "Write it with transformers: AutoTokenizer.from_pretrained(...).save_pretrained()."
    else:
        remedy = "The copy is incomplete: download or copy the model again."
    return LlmserveError(f"{model} lacks {', '.join(missing)}. {remedy}")


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in _weight_names(folder)]


def _weight_names(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return [_WEIGHTS]
    weight_map = _read_json(folder / _INDEX).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or not all(name.endswith(".safetensors") for name in names):
        raise LlmserveError(
            f"{folder / _INDEX} does not map tensors to safetensors files. Download it again."
        )
    return names


def _missing_files(folder: Path) -> list[str]:
    needed = [_CONFIG, _TOKENIZER, *_weight_names(folder)]
    return [name for name in needed if not (folder / name).is_file()]


def _cached_folder(model: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _explained(model):
        config = try_to_load_from_cache(model, _CONFIG)
    return Path(config).parent if isinstance(config, str) else None


def _download(model: str) -> Path:
    from huggingface_hub import model_info, snapshot_download

    with _explained(model):
        # Asked first: without a network, a snapshot falls back to whatever part is cached.
        offered = {file.rfilename for file in model_info(model, timeout=_TIMEOUT_S).siblings or ()}
        needed = {_CONFIG, _TOKENIZER, _INDEX if _INDEX in offered else _WEIGHTS}
        if missing := sorted(needed - offered):
            raise _lacks(model, missing)
        # The weights come last, so that having them means having the optional files too.
        shards = _weight_names(Path(snapshot_download(model, allow_patterns=_SMALL_FILES)))
        if missing := sorted(set(shards) - offered):
            raise _lacks(model, missing)
        patterns = [*_SMALL_FILES, *map(glob.escape, shards)]
        return Path(snapshot_download(model, allow_patterns=patterns))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise LlmserveError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise LlmserveError(f"{path} is not JSON ({error}). Correct or replace it.") from error
    if not isinstance(content, dict):
        raise LlmserveError(f"{path} should hold a JSON object. Correct or replace it.")
    return content


@contextmanager
def _explained(model: str) -> Iterator[None]:
    """Turns the hub client's failures into a cause and a remedy."""
    try:
        yield
    except LlmserveError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, vary by version
        raise LlmserveError(_explain(model, error)) from error


def _explain(model: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"{model!r} is neither a folder nor a hub id such as owner/name. Check the spelling."
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its licence on its Hugging Face page, then {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"There is no folder or hub model named {model}. Check the spelling; "
            f"if the model is private, {log_in}."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"The disk filled up while downloading {model} to {constants.HF_HUB_CACHE}. "
            "Free some space, or set HF_HOME to a folder on a larger disk."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"Cannot write to {constants.HF_HUB_CACHE}. Set HF_HOME to a writable folder."
    local = isinstance(error, errors.LocalEntryNotFoundError)
    if isinstance(error, errors.EntryNotFoundError) and not local:
        return f"{model} has no {_CONFIG}; it may hold only GGUF files. {_USE_ORIGINAL}"
    if constants.HF_HUB_OFFLINE:
        return f"{model} is not fully cached, and HF_HUB_OFFLINE is set. Unset it to download."
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return (
        f"Cannot download {model} ({cause}). Check the model's name, the network and any proxy, "
        "then try again; or copy the model here and give its folder."
    )
