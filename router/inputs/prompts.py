"""From a client's prompts to token ids. All of this may run on a thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from router.inputs import validation
from router.inputs.conversation import Conversation
from router.inputs.request import GenerationRequest, PoolingRequest, PromptInput
from router.inputs.thinking import AnswerStart
from router.inputs.token_count import check_token_count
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
    echo: Echo | None  # if asked for; the service fills it in for token ids or a truncated text
    start: AnswerStart = AnswerStart.IN_TEXT


def cost_in_chars(prompt: PromptInput, *, echo: bool = False) -> int:
    """Estimates the work of preparing a prompt, in characters."""
    if isinstance(prompt, str):
        return len(prompt)
    if not isinstance(prompt, Conversation):
        return len(prompt) if echo else len(prompt) // _IDS_A_CHAR
    texts = [prompt.template_kwargs]
    for message in prompt.messages:
        texts += [message.content, message.reasoning, message.name or "", message.tool_call_id or ""]
        texts += [text for call in message.tool_calls for text in (call.id, call.name, call.arguments)]
    texts += [text for tool in prompt.tools for text in (tool.name, tool.description, tool.parameters)]
    return sum(map(len, texts)) + len(texts) // 3 * _ITEM_CHARS


def request_cost_in_chars(request: GenerationRequest) -> int:
    texts = [request.json_format.schema] if request.json_format else []
    if text_format := request.text_format:
        texts += [text_format.regex or "", text_format.grammar or "", *(text_format.choices or ())]
    return sum(map(len, texts)) + sum(
        _ITEM_CHARS + cost_in_chars(p, echo=request.echo) for p in request.prompts
    )


def pooling_cost_in_chars(request: PoolingRequest) -> int:
    return len(request.query or "") + sum(_ITEM_CHARS + cost_in_chars(each) for each in request.inputs)


def encode_all(
    tokenizer: ModelTokenizer, request: GenerationRequest, vocab_size: int, limit: LengthLimit
) -> list[EncodedPrompt]:
    encoded, tokens = [], 0
    for prompt in request.prompts:
        if isinstance(prompt, str | Conversation):
            encoded.append(_from_text(tokenizer, prompt, request, limit))
            validation.check_ids(validation.prompt_field(prompt), encoded[-1].ids, vocab_size)
        else:
            encoded.append(_from_ids(tokenizer, prompt, request, vocab_size, limit))
        validation.check_tokens_in_all("prompt", tokens := tokens + len(encoded[-1].ids))
    validation.check_echo_size(request, tokens)
    return encoded


def _from_text(
    tokenizer: ModelTokenizer, prompt: str | Conversation, request: GenerationRequest, limit: LengthLimit
) -> EncodedPrompt:
    field, kept = validation.prompt_field(prompt), _tokens_kept(request, limit)
    chat = tokenizer.render(prompt) if isinstance(prompt, Conversation) else None
    text = chat.text if chat else str(prompt)
    if kept is None:
        validation.check_text_could_fit(field, text, tokenizer.longest_token_chars, limit)
    check_token_count(tokenizer, field, text)
    # A chat template writes its own BOS.
    special = chat is None if request.add_special_tokens is None else request.add_special_tokens
    encoding = tokenizer.encode(text, add_special_tokens=special, offsets=request.echo)
    length = min(len(encoding), kept or len(encoding))
    validation.check_prompt_length(field, length, limit)
    validation.check_tokens_in_all(field, len(encoding))
    ids = encoding.ids[-length:]
    if chat:
        return EncodedPrompt(ids, chat.continues, None, chat.start)
    echo = None
    if request.echo and length == len(encoding):
        # A special token that the tokenizer appends reports offset 0, so take the running maximum.
        echo = Echo(text, list(accumulate((start for start, _ in encoding.offsets), max)))
    return EncodedPrompt(ids, _has_text(tokenizer, ids), echo)


def _from_ids(
    tokenizer: ModelTokenizer,
    prompt: Sequence[int],
    request: GenerationRequest,
    vocab_size: int,
    limit: LengthLimit,
) -> EncodedPrompt:
    length = min(len(prompt), _tokens_kept(request, limit) or len(prompt))
    validation.check_prompt_length("prompt", length, limit)
    ids = list(prompt[-length:])
    validation.check_ids("prompt", ids, vocab_size)
    return EncodedPrompt(ids, _has_text(tokenizer, ids), None)


def _tokens_kept(request: GenerationRequest, limit: LengthLimit) -> int | None:
    if request.truncate_prompt_tokens != -1:
        return request.truncate_prompt_tokens
    answer = request.max_tokens or 1
    return limit.tokens - (answer if answer < limit.tokens else 1)


def _has_text(tokenizer: ModelTokenizer, ids: list[int]) -> bool:
    return any(tokenizer.spellings[token_id] for token_id in ids)
