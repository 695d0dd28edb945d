import pytest
from openai.types import Completion

from llmserve.instance.messages import Logprob
from tests.api import scripted
from tests.api.scripted import MODEL, events, sdk_deprecates_completions

pytestmark = sdk_deprecates_completions


def reply(response):
    assert response.status_code == 200, response.text
    return Completion.model_validate(response.json(), strict=True, extra="forbid")


def test_text_and_token_ids_are_the_same_prompt(complete, gateway, smollm_text):
    ids = smollm_text.encode("Say 12")
    for prompt in ("Say 12", ids, ["Say 12"], [ids]):
        assert reply(complete(prompt=prompt)).choices[0].text == "Hello there, world"
    assert [(request.prompt, request.max_tokens) for request in gateway.requests] == [(ids, 16)] * 4


@pytest.mark.parametrize("stream", [False, True])
def test_choices_are_numbered_by_prompt_then_n(client, gateway, stream):
    gateway.script = lambda request: request.prompt
    answer = client.completions.create(model=MODEL, prompt=["a b", "c d e"], n=2, stream=stream)
    texts = [""] * 4
    for part in answer if stream else [answer]:
        for choice in part.choices:
            texts[choice.index] += choice.text
    assert texts == ["a b", "a b", "c d e", "c d e"]


def test_each_prompt_is_counted_once(complete, gateway):
    gateway.cached_tokens = 1
    usage = reply(complete(prompt=["a b", "c d e"], n=3, max_tokens=2)).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 12, 17)
    assert usage.prompt_tokens_details.cached_tokens == 2


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("cached_tokens", [0, 2])
def test_echo_scores_the_whole_prompt(client, gateway, smollm_text, max_tokens, cached_tokens):
    gateway.cached_tokens = cached_tokens
    ids = smollm_text.encode("One two three")
    (choice,) = client.completions.create(
        model=MODEL, prompt=[ids], echo=True, logprobs=1, max_tokens=max_tokens
    ).choices
    words = ["One", " two", " three", "Hello"][: 3 + max_tokens]
    scored = [*ids[1:], *smollm_text.encode("Hello")][: 2 + max_tokens]
    assert (choice.text, choice.finish_reason) == ("".join(words), "length")
    assert choice.logprobs.tokens == words
    assert choice.logprobs.token_logprobs == [None, *(-token / 1e5 for token in scored)]
    assert choice.logprobs.text_offset == [0, 3, 7, 13][: 3 + max_tokens]
    assert choice.logprobs.top_logprobs[:2] == [None, {"t": -1.0, " two": -ids[1] / 1e5}]


def test_end_token_is_scored_too(complete, gateway):
    # Evaluation harnesses ask for one token and drop the last entry, whatever it is.
    gateway.say("")
    (choice,) = complete(echo=True, logprobs=0, max_tokens=1).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Say", ["Say", "<|im_end|>"])


def test_streamed_echo_equals_unstreamed(complete):
    fields = {"prompt": "<|im_start|>🦊, there", "echo": True, "logprobs": 2, "stop": " there"}
    (whole,) = complete(**fields).json()["choices"]
    parts = [event["choices"][0] for event in events(complete(**fields, stream=True))]
    assert "".join(part["text"] for part in parts) == whole["text"] == fields["prompt"] + "Hello"
    for name, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][name]] == values


def test_token_that_the_tokenizer_added_is_not_echoed(complete, smollm_text, monkeypatch):
    encode = smollm_text.encode
    monkeypatch.setattr(
        smollm_text, "encode", lambda text, bos=False, limit=None: [1] * bos + encode(text)
    )
    (choice,) = complete(prompt="a b", echo=True, logprobs=0, max_tokens=0).json()["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a b", [0, 0, 1])


def test_completion_finishes_a_character_that_the_prompt_began(complete, gateway, smollm_text):
    fox = smollm_text.encode("🦊")
    gateway.script = lambda request: fox[1:]
    assert reply(complete(prompt=fox[:1], echo=True)).choices[0].text == "🦊"


def test_impossible_token_has_a_finite_logprob(complete, monkeypatch):
    monkeypatch.setattr(scripted, "scores", lambda tokens, _: [Logprob(float("-inf"), [])])
    assert reply(complete(logprobs=0, max_tokens=1)).choices[0].logprobs.token_logprobs == [-9999]


def test_default_length_shrinks_to_fit_the_context(complete):
    assert reply(complete(prompt=[5] * 254)).usage.total_tokens == 256
