import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers

from llmserve.text.model_text import ModelText

CORPUS = "the quick brown fox jumps over the lazy dog and then hello world says the user"
INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ '[INST] ' + m.content | trim + ' [/INST]<|end|>\n' }}{% endif %}{% endfor %}"
)


def write_sentencepiece(folder):
    """A small tokenizer laid out as Llama 2's: byte fallback, a leading space, and BOS added."""
    learner = Tokenizer(models.BPE())
    learner.train_from_iterator(
        ["▁" + word for word in CORPUS.split()],
        trainers.BpeTrainer(vocab_size=80, show_progress=False),
    )
    learnt = json.loads(learner.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    tokenizer.add_special_tokens([*pieces[:3], AddedToken("<|end|>", rstrip=True, special=True)])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "legacy": False,
        "chat_template": INST_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 512}))
    return folder


@pytest.fixture(scope="session")
def sentencepiece_dir(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture
def folder(sentencepiece_dir, tmp_path):
    """A model folder that the test may change."""
    return shutil.copytree(sentencepiece_dir, tmp_path / "model")


@pytest.fixture(scope="session")
def load_oracle():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained


@pytest.fixture(scope="session", params=["smollm_dir", "sentencepiece_dir"])
def model_dir(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def text(model_dir):
    return ModelText(model_dir)


@pytest.fixture(scope="session")
def oracle(model_dir, load_oracle):
    return load_oracle(model_dir)
