"""The data files in configs/, and the model shapes among them."""

import re
from dataclasses import dataclass, replace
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


def find_hub_model(hub_id: str) -> KnownModel | None:
    """The shipped shape of a hub id, base or chat, for when its own config is out of reach."""
    owner, _, name = hub_id.lower().rpartition("/")
    for model in known_models():
        own_owner, _, own_name = model.repository.lower().partition("/")
        if owner in ("", own_owner) and _base_name(name) == _base_name(own_name):
            return replace(model, repository=hub_id) if owner else model
    return None


def _base_name(name: str) -> str:
    return re.sub(r"^meta-|-(instruct|chat|base|hf)\b", "", name)
