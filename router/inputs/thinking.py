"""How each family of models marks its thinking, and whether an answer begins inside it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

from cluster.errors import InvalidRequest
from router.inputs.call_formats import TAG
from router.inputs.conversation import Conversation, ConversationMessage
from router.inputs.template import ChatTemplate


@dataclass(frozen=True)
class ThinkingFormat:
    opening: str
    closing: str
    lead: str = ""  # white space that the model writes before `opening`
    header: str = ""  # begins every part of an answer; the prompt ends with the first part's
    answer_opening: str = ""  # The model must write this before its answer proper.
    dropped: tuple[str, ...] = ()  # other marks that are no part of the answer
    efforts: Mapping[str, str] = field(default_factory=dict, hash=False)  # for those that the model lacks

    @cached_property
    def tags(self) -> frozenset[str]:
        texts = (self.opening, self.closing, self.header, self.answer_opening, *self.dropped)
        return frozenset(TAG.findall(" ".join(texts)))


THINK = ThinkingFormat("<think>", "</think>")  # Qwen, DeepSeek, GLM and Kimi
GRANITE = replace(THINK, dropped=("<response>", "</response>"))
MISTRAL = ThinkingFormat("[THINK]", "[/THINK]")
GEMMA = ThinkingFormat("<|channel>thought\n", "<channel|>")
HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    header="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
    dropped=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>$id<|message|>"),
    efforts={"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
)

# The first of these words that a template's source contains gives its format.
_BY_WORDS = {
    "<|channel|>final": HARMONY,
    "<|channel>thought": GEMMA,
    "[THINK]": MISTRAL,
    "</think> and write your response between <response>": GRANITE,
    "<think>": THINK,
    "</think>": THINK,
}


class AnswerStart(Enum):
    """Where the prompt leaves the model."""

    BEFORE_THINKING = auto()  # It may think, or answer at once.
    IN_THINKING = auto()
    AFTER_THINKING = auto()
    IN_TEXT = auto()  # It continues a message that the client began.


def format_in_template(template: ChatTemplate) -> ThinkingFormat | None:
    found = next((found for words, found in _BY_WORDS.items() if words in template.source), None)
    return found and replace(found, lead=_lead(template, found))


def format_in_vocabulary(added_tokens: Collection[str]) -> ThinkingFormat | None:
    """Some models think although their template never mentions it."""
    return next((found for found in (THINK, MISTRAL) if found.opening in added_tokens), None)


def answer_start(thinking: ThinkingFormat, prompt: str, continued: str | None) -> AnswerStart:
    """`continued` is the text of the message that the answer continues, if there is one."""
    opening = thinking.opening.strip()
    if continued is not None and (continued or thinking.answer_opening):
        is_open = continued.rfind(opening) > continued.rfind(thinking.closing)
        return AnswerStart.IN_THINKING if is_open else AnswerStart.IN_TEXT
    if (end := prompt[-256:].rstrip()).endswith(opening):
        return AnswerStart.IN_THINKING
    return AnswerStart.AFTER_THINKING if end.endswith(thinking.closing) else AnswerStart.BEFORE_THINKING


def _lead(template: ChatTemplate, thinking: ThinkingFormat) -> str:
    question = ConversationMessage("user", "question")
    answer = ConversationMessage("assistant", "answer", reasoning="thought")
    try:
        prompt = template.render(Conversation([question]))
        whole = template.render(Conversation([question, answer], add_generation_prompt=False))
    except InvalidRequest:
        return ""
    lead, found, _ = whole.removeprefix(prompt).partition(thinking.opening)
    return lead if found and lead.isspace() else ""
