"""From a client's prompts to token ids. All of this may run on a thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from router.inputs import validation
from router.inputs.conversation import Conversation
from router.inputs.request import GenerationRequest, PromptInput
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.validation import LengthLimit

_ITEM_CHARS = 48  # the fixed cost of a prompt, message, call or tool, in characters
_IDS_A_CHAR = 8  # Checking this many ids costs as much as tokenising a character.


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    offsets: Sequence[int]  # where each token starts in `text`


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    ids: list[int]
    continues: bool  # whether the answer continues the prompt's text, and so keeps its leading space
    echo: Echo | None  # if asked for; the service fills it in for a prompt of token ids


def cost_in_chars(prompt: PromptInput, *, echo: bool = False) -> int:
    """Estimates the work of preparing a prompt, in characters."""
    if isinstance(prompt, str):
        return len(prompt)
    if not isinstance(prompt, Conversation):
        return len(prompt) if echo else len(prompt) // _IDS_A_CHAR
    texts = [prompt.template_kwargs]
    for message in prompt.messages:
        texts += [message.content, message.name or "", message.tool_call_id or ""]
        texts += [text for call in message.tool_calls for text in (call.id, call.name, call.arguments)]
    texts += [text for tool in prompt.tools for text in (tool.name, tool.description, tool.parameters)]
    return sum(map(len, texts)) + len(texts) // 3 * _ITEM_CHARS


def request_cost_in_chars(request: GenerationRequest) -> int:
    schema = request.json_format.schema if request.json_format else ""
    return len(schema) + sum(_ITEM_CHARS + cost_in_chars(p, echo=request.echo) for p in request.prompts)


def encode_all(
    tokenizer: ModelTokenizer, request: GenerationRequest, vocab_size: int, limit: LengthLimit
) -> list[EncodedPrompt]:
    encoded, tokens = [], 0
    for prompt in request.prompts:
        if isinstance(prompt, str | Conversation):
            encoded.append(_from_text(tokenizer, prompt, request.echo, vocab_size, limit))
        else:
            encoded.append(_from_ids(tokenizer, prompt, vocab_size, limit))
        validation.check_tokens_in_all("prompt", tokens := tokens + len(encoded[-1].ids))
    validation.check_echo_size(request, tokens)
    return encoded


def _from_text(
    tokenizer: ModelTokenizer, prompt: str | Conversation, echo: bool, vocab_size: int, limit: LengthLimit
) -> EncodedPrompt:
    field, is_text = validation.prompt_field(prompt), isinstance(prompt, str)
    text = prompt if isinstance(prompt, str) else tokenizer.render(prompt)
    validation.check_text_could_fit(field, text, tokenizer.longest_token_chars, limit)
    # A chat template writes its own BOS.
    encoding = tokenizer.encode(text, add_special_tokens=is_text, offsets=echo)
    validation.check_prompt_length(field, len(encoding), limit)
    validation.check_ids(field, ids := encoding.ids, vocab_size)
    # A special token that the tokenizer appends reports offset 0, so take the running maximum.
    echoed = Echo(text, list(accumulate((start for start, _ in encoding.offsets), max))) if echo else None
    return EncodedPrompt(ids, is_text and _has_text(tokenizer, ids), echoed)


def _from_ids(
    tokenizer: ModelTokenizer, prompt: Sequence[int], vocab_size: int, limit: LengthLimit
) -> EncodedPrompt:
    validation.check_prompt_length("prompt", len(prompt), limit)
    ids = list(prompt)
    validation.check_ids("prompt", ids, vocab_size)
    return EncodedPrompt(ids, _has_text(tokenizer, ids), None)


def _has_text(tokenizer: ModelTokenizer, ids: list[int]) -> bool:
    return any(tokenizer.spellings[token_id] for token_id in ids)
