"""The data files in configs/, and the model shapes among them."""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml


def config_text(file_name: str) -> str:
    return (files("llmserve_planner") / "configs" / file_name).read_text(encoding="utf-8")


@cache
def load_config(name: str) -> dict[str, Any]:
    content: dict[str, Any] = yaml.safe_load(config_text(f"{name}.yaml"))
    return content


@dataclass(frozen=True)
class KnownModel:
    name: str
    repository: str
    config: dict[str, Any]


def known_models() -> list[KnownModel]:
    return [KnownModel(name, **entry) for name, entry in load_config("models")["models"].items()]


def find_model(name: str) -> KnownModel | None:
    return next((model for model in known_models() if model.name.lower() == name.lower()), None)
