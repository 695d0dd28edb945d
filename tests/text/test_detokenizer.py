from hypothesis import given, settings
from hypothesis import strategies as st

from llmserve.text.detokenizer import Detokenizer
from llmserve.text.model_text import ModelText

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
letters = st.characters(
    min_codepoint=32, max_codepoint=0x1FFFF, codec="utf-8", exclude_characters="\ufffd"
)
fragments = st.sampled_from([" the", "fox", " ", "\n", "🦊", "日本語", "<think>"])
texts = st.lists(fragments | letters, max_size=12).map("".join)


def pieces(text, tokens, **options):
    detokenizer = Detokenizer(text.vocabulary, **options)
    return [detokenizer.add(token) for token in tokens]


@quick
@given(sample=texts)
def test_stream_equals_decoding_at_once(text, oracle, sample):
    tokens = [*text.encode(sample), oracle.eos_token_id, *text.encode(sample, False)]
    streamed = "".join(pieces(text, tokens))
    assert streamed == oracle.decode(tokens, skip_special_tokens=True)
    assert "\ufffd" not in streamed


@quick
@given(sample=texts, data=st.data())
def test_continuation_joins_its_prompt_wherever_it_is_cut(text, oracle, sample, data):
    tokens = text.encode(sample)
    cut = data.draw(st.integers(0, len(tokens)))
    joined = pieces(text, tokens[:cut]) + pieces(text, tokens[cut:], continues=tokens[:cut])
    assert "".join(joined) == oracle.decode(tokens, skip_special_tokens=True)


def test_any_byte_level_tokens_decode_as_in_transformers(smollm_dir, load_oracle):
    text, oracle = ModelText(smollm_dir), load_oracle(smollm_dir)

    @quick
    @given(st.lists(st.integers(0, 260) | st.integers(0, 49151), max_size=20))
    def check(tokens):
        tokens = tokens + text.encode(".")  # an unfinished last character would be left out
        assert "".join(pieces(text, tokens, show_control=True)) == oracle.decode(tokens)

    check()


def test_emoji_in_four_byte_tokens_arrives_whole(sentencepiece_dir):
    tokens = [3 + byte for byte in "🦊".encode()]
    text = ModelText(sentencepiece_dir)
    assert pieces(text, tokens) == ["", "", "", "🦊"]
    assert text.vocabulary.label(tokens[0]) == "bytes:\\xf0"


def test_id_in_the_padding_of_the_output_layer_has_no_text(sentencepiece_dir):
    assert pieces(ModelText(sentencepiece_dir), [511]) == [""]
