import pytest

from llmserve.engine import engine as engine_module
from llmserve.engine.drafter import Drafter
from llmserve.instance.messages import Request, Sampling
from llmserve.weights.cache import ensure_converted
from llmserve_planner.model.draft import DraftCost
from tests.checkpoints import write_random_llama
from tests.engine.families import save_family
from tests.engine.test_engine import prompt, results

REQUESTS = [
    Request(0, prompt(0, 150), 60, Sampling(1.0, seed=1), logprobs=1),
    Request(1, prompt(0, 150)[:90] + prompt(1, 9), 60, Sampling(0.9, 0.9, 10, seed=2), logprobs=0),
]


@pytest.fixture
def draft_steps(monkeypatch):
    """The tokens in each of the draft model's steps. Here it counts as cheap, whatever its size."""
    steps, run = [], Drafter._run
    monkeypatch.setattr(engine_module, "draft_cost", lambda *_: DraftCost(0.2, 0.04))
    monkeypatch.setattr(
        Drafter,
        "_run",
        lambda self, tokens, **how: steps.append(len(tokens)) or run(self, tokens, **how),
    )
    return steps


def drafted_by(folder):
    return {"draft_path": str(ensure_converted(folder, "int8"))}


@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_a_model_guesses_all_its_own_tokens(tmp_path, make_engine, run, draft_steps, family):
    folder = save_family(tmp_path, family)
    plain, drafted = (
        make_engine(folder, speculation=False),
        make_engine(folder, **drafted_by(folder)),
    )
    for request in REQUESTS:
        (expected, plain_steps), (outputs, steps) = run(plain, request), run(drafted, request)
        assert results(outputs) == results(expected)
        assert steps < plain_steps / 2.5


def test_a_hybrid_goes_back_after_a_wrong_guess(
    tmp_path, make_engine, run, draft_steps, monkeypatch
):
    """It guesses for itself, so it is right whenever its state is. Some guesses are spoilt."""
    folder, guess, guessed = save_family(tmp_path, "qwen3_5"), Drafter._guess, []

    def spoilt(self, sequence, tokens):
        token, _ = guess(self, sequence, tokens)
        guessed.append([*self._tokens, token])
        return token ^ (len(self._tokens) % 7 in (0, 2)), 1.0  # sure, so that it guesses on

    monkeypatch.setattr(Drafter, "_guess", spoilt)
    request = Request(0, prompt(0, 30), 200)
    expected, plain_steps = run(make_engine(folder, speculation=False), request)
    outputs, steps = run(make_engine(folder, **drafted_by(folder)), request)
    assert results(outputs) == results(expected)
    text = [*prompt(0, 30), *(token for output in expected for token in output.tokens)]
    on_course = [one for one in guessed if one[:-1] == text[: len(one) - 1]]
    assert len(on_course) < len(guessed)  # some wrong guesses went into its state
    assert all(one == text[: len(one)] for one in on_course)
    assert plain_steps / 6 < steps < plain_steps / 1.3
    assert max(draft_steps[1:]) <= 6


def test_an_int8_draft_saves_an_int4_model_steps(tmp_path, make_engine, run, draft_steps):
    """How many it saves depends on the kernel set's rounding."""
    folder, request = save_family(tmp_path, "qwen3_5"), Request(0, prompt(0, 30), 200)
    expected, plain_steps = run(make_engine(folder, weights="int4", speculation=False), request)
    outputs, steps = run(make_engine(folder, weights="int4", **drafted_by(folder)), request)
    assert results(outputs) == results(expected)
    assert draft_steps
    assert steps < plain_steps


def test_a_useless_draft_changes_nothing_and_is_given_up(
    tmp_path, make_engine, run, small_dir, draft_steps
):
    other = write_random_llama(tmp_path, seed=1, vocab_size=40)
    request = Request(0, prompt(0, 20), 600, Sampling(0.1, frequency_penalty=2.0), logprobs=1)
    expected, _ = run(make_engine(small_dir), request)
    assert results(run(make_engine(small_dir, **drafted_by(other)), request)[0]) == results(
        expected
    )
    assert 0 < len(draft_steps) < 200


def test_it_does_nothing_under_load(make_engine, run, small_dir, draft_steps):
    requests = [Request(i, prompt(i, 20), 40, Sampling(1.0, seed=i)) for i in range(2)]
    engine = make_engine(small_dir, **drafted_by(small_dir))
    for request in requests:
        engine.add(request)
    while engine.load().running + engine.load().waiting == 2:
        engine.step()
    assert not draft_steps


@pytest.mark.parametrize(("salt", "computed"), [(b"", 1), (b"another key", 64)])
def test_a_text_is_kept_only_for_its_own_key(
    make_engine, run, small_dir, draft_steps, salt, computed
):
    engine = make_engine(small_dir, **drafted_by(small_dir))
    run(engine, Request(0, prompt(0, 100), 20, Sampling(1.0)))
    draft_steps.clear()
    run(engine, Request(1, prompt(0, 100), 20, Sampling(1.0), cache_salt=salt))
    assert draft_steps[0] == computed
