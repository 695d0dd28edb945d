"""llmserve on Ray Serve: `serve run llmserve.ray_serve:build replicas=2 model=...`."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from llmserve_planner.errors import LlmserveError

__all__ = ["build"]


def build(arguments: Mapping[str, object]) -> Any:
    """The Serve application. `arguments` holds `replicas`, and `up`'s flags without the dashes."""
    if not find_spec("ray"):
        raise LlmserveError(
            'Ray Serve is an extra. On every machine, run pip install ".[ray]" in llmserve\'s '
            "folder."
        )
    from llmserve.ray_serve.arguments import read_arguments
    from llmserve.ray_serve.replica import application

    return application(read_arguments(arguments))
