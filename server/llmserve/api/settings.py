"""What `up`'s flags say of serving. Every front-end process gets a copy."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    served_model_name: str | None = None
    chat_template: Path | None = None
    allow_control_tokens: bool = False
    record_trace: Path | None = None
    drain_s: float = 25.0  # within the 30 s that Kubernetes allows by default
