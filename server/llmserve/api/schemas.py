"""The request fields that are honoured, with their types and ranges."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from llmserve.api import limits

Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Count = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
LogitBias = dict[str, Annotated[float, Meta(ge=-100, le=100)]]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    # Read only to be refused.
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]


class Body(Struct, kw_only=True):
    model: str = ""


class GenerationBody(Body, kw_only=True):
    """A sampling field that is left at None takes the model's default."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    best_of: int = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[LogitBias, Meta(max_length=limits.MAX_LOGIT_BIASES)] = {}
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)] = ""
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKENS)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
