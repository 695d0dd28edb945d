"""What the host sets up and the guest expects."""

from pathlib import Path
from typing import NamedTuple

SOCKETS, L3S_PER_SOCKET, CORES_PER_L3, THREADS_PER_CORE = 2, 2, 2, 2  # and a node for each socket
CPUS_PER_L3 = CORES_PER_L3 * THREADS_PER_CORE
CPUS_PER_NODE = L3S_PER_SOCKET * CPUS_PER_L3
CPUS = SOCKETS * CPUS_PER_NODE
NODE_MIB = 1536

CASES = ("topology", "pinned", "control", "spanning", "cgroup", "front_ends", "calibration", "unit")

ENVIRONMENT = Path("/opt/llmserve")  # in the guest, where the systemd unit expects it

LAYERS, KV_HEADS, HEAD_DIM = 4, 4, 64
SHAPE = {
    "hidden_size": KV_HEADS * HEAD_DIM,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": KV_HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": 8192,
    "max_position_embeddings": 65536,  # so long that a memory limit has to shorten it
}
KV_TOKEN_BYTES = LAYERS * KV_HEADS * 2 * (HEAD_DIM + 4)  # an int8 key and value, with their scales


class Folder(NamedTuple):
    """The one folder that both may write. It has the same path in the guest."""

    root: Path

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def weights_bytes(self) -> int:
        (converted,) = self.cache.glob("weights/*.bin")
        return converted.stat().st_size

    def passed(self, case: str) -> Path:
        """A file that appears once the whole case has passed."""
        return self.logs / f"{case}.passed"
