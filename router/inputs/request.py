"""A request as every API hands it to the service. Its types are checked, but not yet its values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from router.inputs.conversation import Conversation

PromptInput = str | Sequence[int] | Conversation


@dataclass(frozen=True, slots=True)
class JsonFormat:
    """The answer must be JSON that meets a schema."""

    schema: str = '{"type":"object"}'  # as JSON text
    strict: bool = True  # if false, keywords that cannot be enforced are ignored
    field: str = "response_format"  # what the client calls it, for error messages


@dataclass(frozen=True, slots=True)
class TextFormat:
    """The answer must be one of some texts, or match a regex or a grammar. Exactly one of them is set."""

    field: str  # what the client calls it, for error messages
    choices: Sequence[str] | None = None
    regex: str | None = None
    grammar: str | None = None  # in GBNF or Lark


@dataclass(slots=True, kw_only=True)  # A frozen dataclass would be slower to build, on every request.
class GenerationRequest:
    prompts: Sequence[PromptInput]  # a conversation is always the only prompt
    n: int = 1  # choices for each prompt
    model: str = ""  # empty means the served model
    max_tokens: int | None = None  # None means up to the context limit
    clamp_max_tokens: bool = False  # lower max_tokens to fit the context, rather than refuse
    temperature: float | None = None  # here and in the next four fields, None means the model's default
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
    logprobs: int | None = None  # return each token's logprob, with this many top alternatives
    prompt_logprobs: int | None = None  # the same for the prompt's tokens, without an echo
    echo: bool = False
    json_format: JsonFormat | None = None
    text_format: TextFormat | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # None means yes for a text, and no for a chat
    truncate_prompt_tokens: int | None = None  # keep only the prompt's last tokens; -1 keeps all that fit
    cache_salt: str = ""
    background: bool = False
    priority: int = 0
    deadline: float | None = None  # on the clock of time.monotonic

    @property
    def chat(self) -> Conversation | None:
        return first if isinstance(first := self.prompts[0], Conversation) else None


@dataclass(slots=True, kw_only=True)
class PoolingRequest:
    """Asks for each input's embedding or, with a `query`, for each input's score as a document."""

    inputs: Sequence[str | Sequence[int]]
    query: str | None = None
    model: str = ""
    dimensions: int | None = None
    top_n: int | None = None
    prompt_name: str | None = None  # one of the model's own prompts; None means its default, if it has one
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # cut an input to this many tokens; -1 is the model's limit
    max_tokens_per_doc: int | None = None
    cache_salt: str = ""
    background: bool = False
    priority: int = 0
    deadline: float | None = None  # on the clock of time.monotonic

    @property
    def task(self) -> str:
        return "embed" if self.query is None else "rerank"

    @property
    def field(self) -> str:
        """What the client calls the inputs."""
        return "input" if self.query is None else "documents"
