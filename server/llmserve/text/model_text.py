"""Everything that the server knows about one model's text."""

from pathlib import Path
from typing import Any

from llmserve.text.chat_template import ChatTemplate, Message, model_template, override_template
from llmserve.text.control_tokens import ControlTokens
from llmserve.text.errors import PromptError
from llmserve.text.generation_config import read_generation_config
from llmserve.text.model_files import read_settings
from llmserve.text.tokenizer import encode, load_tokenizer, named_tokens
from llmserve.text.vocabulary import Vocabulary

_UNTRUSTED_ROLES = ("user", "tool")


class ModelText:
    """Keeps nothing of a request, and may be used from several threads."""

    def __init__(
        self, model_dir: Path, chat_template: Path | None = None, allow_control_tokens: bool = False
    ) -> None:
        config = read_settings(model_dir / "config.json")
        settings = read_settings(model_dir / "tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # the older layout
            settings |= read_settings(model_dir / "special_tokens_map.json")
        self._tokenizer = load_tokenizer(model_dir, settings, config.get("model_type"))
        self._named_tokens = named_tokens(settings)
        self._control_tokens = ControlTokens(self._tokenizer)
        self._allow_control_tokens = allow_control_tokens

        self.vocabulary = Vocabulary(self._tokenizer)
        self.vocab_size: int = config.get("vocab_size") or self._tokenizer.get_vocab_size()
        self.defaults = read_generation_config(model_dir)
        self.eos_tokens = self._valid_ids(
            config.get("eos_token_id"),
            self.defaults.eos_token_id,
            self._tokenizer.token_to_id(self._named_tokens.get("eos_token", "")),
        )

        self._template: ChatTemplate | None = None
        self._why_no_chat = ""
        if chat_template is not None:
            self._template = override_template(chat_template)
        else:
            try:
                self._template = model_template(model_dir, settings)
            except PromptError as error:  # completions still work
                self._why_no_chat = str(error)

    def encode(
        self, prompt: str, add_special_tokens: bool = True, limit_tokens: int | None = None
    ) -> list[int]:
        """A raw prompt, whose author may write control tokens."""
        return encode(self._tokenizer, prompt, add_special_tokens, limit_tokens)

    def encode_chat(
        self,
        messages: list[Message],
        add_generation_prompt: bool = True,
        variables: dict[str, Any] | None = None,
        limit_tokens: int | None = None,
    ) -> list[int]:
        if self._template is None:
            raise PromptError(self._why_no_chat)
        masked = [self._masked(message) for message in messages]
        prompt = self._template.render(
            masked, add_generation_prompt, self._named_tokens | (variables or {})
        )
        if masked != messages:
            return self._control_tokens.encode_masked(prompt, limit_tokens)
        # The template writes its own BOS.
        return self.encode(prompt, add_special_tokens=False, limit_tokens=limit_tokens)

    def template_reads(self, variable: str) -> bool:
        return self._template is not None and variable in self._template.variables

    def control_token_id(self, text: str) -> int | None:
        return self._control_tokens.ids.get(text)

    def _masked(self, message: Message) -> Message:
        if self._allow_control_tokens or message["role"] not in _UNTRUSTED_ROLES:
            return message
        return {field: self._control_tokens.mask(text) for field, text in message.items()}

    def _valid_ids(self, *sources: int | list[int] | None) -> list[int]:
        ids = {
            each
            for source in sources
            for each in (source if isinstance(source, list) else [source])
        }
        return sorted(each for each in ids if isinstance(each, int) and 0 <= each < self.vocab_size)
