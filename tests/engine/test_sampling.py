import numpy as np
import pytest

from llmserve._kernels import Team
from llmserve.engine.sampling import Prediction, logprob, sample
from llmserve.engine.sequence import Sequence
from llmserve.instance.messages import Request, Sampling


def test_penalties_count_what_they_should_and_logprobs_come_before_them():
    how = Sampling(
        presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias=[(4, 3.0)]
    )
    sequence = Sequence(Request(0, [0, 1], 9, how, logprobs=1))
    sequence.tokens.extend([2, 2, 3])
    logits = np.array([[4, -4, 4, 4, 1, 1]], np.float32)
    unpenalised = logprob(logits[0], 4, 1)
    assert sample(Team([-1]), logits, [Prediction(sequence, guesses=[2])]) == [(4, unpenalised)]
    assert logits.tolist() == [[2, -8, 2 - 0.5 - 0.75, 2 - 0.5 - 0.25, 4, 1]]


def test_logprobs_are_normalised_and_sorted():
    score = logprob(np.log(np.array([1, 4, 1, 2], np.float32)) + 200, 2, 9)
    assert score.chosen == pytest.approx(np.log(1 / 8), abs=1e-4)
    assert [token for token, _ in score.top] == [1, 3, 0, 2]
    assert np.exp([value for _, value in score.top]).sum() == pytest.approx(1, abs=1e-4)
