import pytest

from llmserve._kernels import Team, instruction_sets


@pytest.fixture(scope="module", params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def team(isa):
    return Team([-1, -1], isa)


@pytest.fixture(scope="module")
def other_teams(isa):
    """One thread, and more threads than most test machines have cores."""
    return [Team([-1], isa), Team([-1] * 9, isa)]
