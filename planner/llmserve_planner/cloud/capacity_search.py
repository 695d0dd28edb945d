"""Branch and bound over sizes: only the one that may yet be cheapest is looked at more closely."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

from llmserve_planner.cloud.capacity_fleet import Fleet
from llmserve_planner.cloud.capacity_size import Size
from llmserve_planner.deployment import Bounds


def least_usd_per_hour(fleet: Fleet, spare: int) -> float:
    """Rounded, so that two of a size tie with one of twice the size."""
    return round((fleet.fewest + spare) * (fleet.size.offer.usd_per_hour or 0), 6)


def cheapest_first(fleets: Sequence[Fleet], spare: int) -> Iterator[Fleet]:
    """Those that hold the rate. Of equal costs, the one with the fewest machines comes first."""

    def entry(index: int) -> tuple[float, int, int]:
        return least_usd_per_hour(fleets[index], spare), fleets[index].fewest, index

    heap = sorted(entry(index) for index, fleet in enumerate(fleets) if not fleet.obstacle)
    while heap:
        index = heapq.heappop(heap)[-1]
        if (fleet := fleets[index]).settled:
            yield fleet
            continue
        fleet.narrow()
        if not fleet.obstacle:
            heapq.heappush(heap, entry(index))


def quickest_times(sizes: Sequence[Size], slowness: Callable[[Bounds], float]) -> Bounds | None:
    """The idle times with the least slowness, which must grow with each. None if all are inf."""
    best, least = None, math.inf
    roomiest = sorted(sizes, key=lambda size: size.budget.total_bytes)
    rivals = {size.hardware: size for size in roomiest if size.holds_weights}
    for hardware in sorted(rivals, key=lambda one: slowness(one.ideal.times)):
        if slowness(hardware.ideal.times) >= least:
            break
        for times in rivals[hardware].idle_times():
            if slowness(times) < least:
                best, least = times, slowness(times)
    return best
