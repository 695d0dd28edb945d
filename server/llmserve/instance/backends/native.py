"""Our own engine, as a back end."""

import os

from llmserve._kernels import Team
from llmserve.engine.engine import Engine
from llmserve.instance.backend import BackendConfig, Capabilities
from llmserve_planner.step_policy import KV_BLOCK_TOKENS


class NativeBackend(Engine):
    """Computes on one pinned thread for each CPU, of which the calling thread is the first."""

    def __init__(self, config: BackendConfig) -> None:
        team = Team(config.cpus)
        super().__init__(config, team)
        os.sched_setaffinity(0, config.cpus[:1])
        self.capabilities = Capabilities(
            description=f"native ({team.isa})",
            logprobs=True,
            penalties=True,
            prefix_block_tokens=KV_BLOCK_TOKENS if config.prefix_cache else 0,
        )
