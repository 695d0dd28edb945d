"""From a request's prompt or messages to token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmserve.api.errors import ApiError
from llmserve.api.limits import MAX_CHOICES, TOKENIZE_TOKENS
from llmserve.api.schemas import ChatBody, ChatMessage, CompletionBody, ContentPart, TokenizeBody
from llmserve.api.unsupported import unsupported
from llmserve.text.chat_template import Message
from llmserve.text.model_text import ModelText


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None  # as the client wrote it, for `echo`


def completion_prompts(body: CompletionBody, text: ModelText, limit_tokens: int) -> list[Prompt]:
    given = _as_batch(body.prompt)
    if len(given) * body.n > MAX_CHOICES:
        raise ApiError(
            f"{len(given)} prompts with n={body.n} are over the limit of {MAX_CHOICES} choices. "
            "Split them over several requests.",
            "prompt",
        )
    return [
        Prompt(text.encode(each, body.add_special_tokens, limit_tokens), each)
        if isinstance(each, str)
        else Prompt(each)
        for each in given
    ]


def chat_tokens(
    messages: list[ChatMessage], body: ChatBody | TokenizeBody, text: ModelText, limit_tokens: int
) -> list[int]:
    variables = body.chat_template_kwargs
    if body.reasoning_effort is not None:
        if not text.template_reads("reasoning_effort"):
            raise unsupported("reasoning_effort", "a reasoning effort with this model")
        variables = variables | {"reasoning_effort": body.reasoning_effort}
    plain = [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return text.encode_chat(plain, body.add_generation_prompt, variables, limit_tokens)


def tokenize(body: TokenizeBody, text: ModelText, max_context: int) -> list[int]:
    limit_tokens = max(max_context, TOKENIZE_TOKENS)
    if body.prompt is not None and body.messages is None:
        return text.encode(body.prompt, body.add_special_tokens, limit_tokens)
    if body.messages is not None and body.prompt is None:
        return chat_tokens(body.messages, body, text, limit_tokens)
    raise ApiError("Give either `prompt` or `messages`.", "prompt")


def check_token_ids(tokens: Sequence[int], vocab_size: int, param: str) -> None:
    for extreme in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= extreme < vocab_size:
            raise ApiError(
                f"`{param}` has the token id {extreme}. Use ids from 0 to {vocab_size - 1}.", param
            )


def _as_batch(prompt: str | list[str | int | list[int]]) -> Sequence[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    ids = [each for each in prompt if isinstance(each, int)]
    if len(ids) == len(prompt):
        return [ids]
    if ids:
        raise ApiError("`prompt` mixes token ids with prompts. Put the ids in a list.", "prompt")
    return [each for each in prompt if not isinstance(each, int)]


def _plain(message: ChatMessage, where: str) -> Message:
    """A message as templates expect it, with its content in one string."""
    for field in ("tool_calls", "function_call", "audio"):
        if getattr(message, field):
            raise unsupported(f"{where}.{field}", "audio" if field == "audio" else "tool calling")
    content = message.content
    if isinstance(content, list):
        content = "".join(
            _part_text(part, f"{where}.content[{index}]") for index, part in enumerate(content)
        )
    elif content is None:
        if message.role != "assistant":
            raise ApiError(f"`{where}` has no content. Give it some text.", f"{where}.content")
        content = message.refusal or ""
    plain = {"role": message.role, "content": content}
    for field in ("name", "tool_call_id", "reasoning_content"):
        if (value := getattr(message, field)) is not None:
            plain[field] = value
    return plain


def _part_text(part: ContentPart, where: str) -> str:
    if part.type not in ("text", "refusal"):
        raise unsupported(where, f"content of type `{part.type[:40]}`, only text")
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise ApiError(f"`{where}` has no `{part.type}` field. Add it.", where)
    return text
