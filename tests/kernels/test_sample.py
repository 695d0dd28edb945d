import numpy as np
import pytest

from llmserve._kernels import Rows

LOGITS = 3 * np.random.default_rng(0).standard_normal((1, 1003), np.float32)


def draw(team, logits, count, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0, seed=0):
    draws = [(0, temperature, top_p, min_p, top_k, seed, position) for position in range(count)]
    return team.sample(Rows(logits), draws)


def probabilities(logits, temperature=1.0, top_p=1.0, min_p=0.0, top_k=0):
    """By sorting, in the order that transformers applies the filters."""
    order = np.argsort(-logits)
    p = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    p[top_k or len(p) :] = 0
    p[np.cumsum(p) - p >= top_p * p.sum()] = 0
    p[p < min_p] = 0
    return (p / p.sum())[np.argsort(order)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.5},
        {"top_p": 0.6},
        {"top_p": 0.2, "temperature": 4.0},
        {"top_k": 3},
        {"top_k": 40, "temperature": 5.0},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.7, "min_p": 0.05, "temperature": 1.5},
    ],
)
def test_draws_follow_the_distribution(team, settings):
    count = 6000
    expected = count * probabilities(LOGITS[0], **settings)
    seen = np.bincount(draw(team, LOGITS, count, **settings), minlength=len(expected))
    assert not seen[expected == 0].any()
    assert seen[expected > 15].all()
    assert (np.abs(seen - expected) < 4.5 * np.sqrt(expected) + 4).all()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}],
)
@pytest.mark.parametrize("best", [0, 255, 256, 1002])
def test_each_extreme_is_greedy(team, settings, best):
    logits = LOGITS.copy()
    logits[0, best] = logits.max() + 0.01
    assert set(draw(team, logits, 20, **settings)) == {best}


def test_only_the_seed_and_position_matter(team, other_teams):
    tokens = draw(team, LOGITS, 200, top_p=0.9, seed=2**64 - 1)
    assert tokens != draw(team, LOGITS, 200, top_p=0.9, seed=1)
    for other in other_teams:
        assert draw(other, LOGITS, 50, top_p=0.9, seed=2**64 - 1) == tokens[:50]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite(team, temperature):
    logits = np.full_like(LOGITS, -np.inf)
    assert draw(team, logits, 1, temperature) == [-1]
    assert draw(team, np.full_like(LOGITS, np.nan), 1, temperature) == [-1]
    logits[0, 700], logits[0, 3] = -5, np.nan
    assert set(draw(team, logits, 20, temperature, top_k=3, top_p=0.9)) == {700}


@pytest.mark.parametrize(
    "wrong",
    [
        (1, 1.0, 1.0, 0.0, 0, 0, 0),
        (0, np.nan, 1.0, 0.0, 0, 0, 0),
        (0, 1.0, 1.1, 0.0, 0, 0, 0),
        (0, 1.0, 1.0, 0.0, -1, 0, 0),
    ],
)
def test_a_wrong_draw_is_refused(team, wrong):
    with pytest.raises(ValueError, match=r"row|top_"):
        team.sample(Rows(LOGITS), [wrong])
