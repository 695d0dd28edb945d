"""What the comparison needs to know of a server."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.models import Model
from benchmarks.rows import Row
from benchmarks.workspace import Arguments, Workspace

SERVED_NAME = "benchmark"


@dataclass(frozen=True)
class Setting:
    """What all the engines of one comparison share."""

    workspace: Workspace
    model: Model
    rows: list[Row]
    cpus: list[int]
    cpu_flags: frozenset[str]

    @property
    def max_clients(self) -> int:
        return max(row.clients for row in self.rows)

    @property
    def max_context(self) -> int:
        return max(row.context_tokens for row in self.rows)

    @property
    def kv_tokens(self) -> int:
        """Enough that no engine has to queue or pre-empt a request."""
        return max(row.clients * row.context_tokens for row in self.rows) + 512

    @property
    def has_bf16(self) -> bool:
        return bool(self.cpu_flags & {"avx512_bf16", "amx_bf16", "bf16"})


@dataclass(frozen=True)
class Launch:
    """A server's command line, which `--port N` completes."""

    command: Arguments
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Prepared:
    version: str
    weight_bytes_per_token: float
    memory_bytes: float
    """A generous guess, for deciding how many idle servers may stay in memory."""


class Engine(ABC):
    def __init__(self, name: str, setting: Setting, *, four_bit: bool, peer: bool = True) -> None:
        self.name = name
        self.setting = setting
        self.four_bit = four_bit
        self.peer = peer

    def takes(self, row: Row) -> bool:
        return True

    @abstractmethod
    def prepare(self) -> Prepared:
        """Installs and converts whatever is missing, or raises CannotRun."""

    @abstractmethod
    def launch(self, row: Row) -> Launch:
        """The best settings for a row. The server is restarted when they change."""


def cpu_info(key: str) -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        name, _, value = line.partition(":")
        if name.strip() == key:
            return value.strip()
    return ""
