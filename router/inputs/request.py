"""A request as either API hands it over. Its types are right, and its values not yet checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from router.inputs.conversation import Conversation

PromptInput = str | Sequence[int] | Conversation


@dataclass(frozen=True, slots=True)
class JsonFormat:
    """The answer must be JSON that meets a schema."""

    schema: str = '{"type":"object"}'  # as JSON text
    strict: bool = True  # otherwise keywords that cannot be enforced are passed over


@dataclass(slots=True, kw_only=True)  # Not frozen, which would cost every request a call for each field.
class GenerationRequest:
    prompts: Sequence[PromptInput]  # a chat comes alone
    n: int = 1  # answers to each
    model: str = ""  # empty is whichever is served
    max_tokens: int | None = None  # None is up to the limit
    clamp_max_tokens: bool = False  # lower it to the room that is left, rather than refuse
    temperature: float | None = None  # for these five, None is the model's default
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # score each token, with this many alternatives
    echo: bool = False
    json_format: JsonFormat | None = None
    cache_salt: str = ""
    background: bool = False
    deadline: float | None = None  # on the clock of time.monotonic

    @property
    def chat(self) -> Conversation | None:
        return first if isinstance(first := self.prompts[0], Conversation) else None
