"""Ray's choice of machine for a request. Ray pickles this module whole, so it imports little."""

import random
from typing import Any

from ray.serve.request_router import RequestRouter


class LeastBusy(RequestRouter):  # type: ignore[misc]
    """Ray's default would send everything to the proxy's own machine, until it is at Ray's cap."""

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        refused_by = []
        if pending_request:
            refused_by = pending_request.kwargs.get("refused_by", [])
            pending_request.routing_context.should_backoff = True  # or Ray retries without a pause
        untried = [one for one in candidate_replicas if one.node_id not in refused_by]
        # With none left, the request goes to one that has refused it, which answers nothing.
        candidates = untried or candidate_replicas
        # Ray takes the first of those with the fewest requests.
        return [random.sample(candidates, len(candidates))]
