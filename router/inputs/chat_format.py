"""All that a model's chat templates say: how to render a chat, and how the model marks thinking and calls."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from cluster.errors import InvalidRequest
from router.inputs.conversation import Conversation, ConversationMessage
from router.inputs.template import ChatTemplate, read_kwargs
from router.inputs.thinking import THINK, AnswerStart, answer_start, format_in_template, format_in_vocabulary
from router.inputs.tool_format import ToolTemplate

_SYSTEM_ROLES = ("system", "developer")
# The prompt is cut where this mark appears. Its space shows whether the template trims messages.
_CUT = "BATON_CONTINUES_HERE "


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str
    start: AnswerStart
    continues: bool  # whether the answer continues a message's text


class ChatFormat:
    def __init__(
        self, source: str, tool_source: str, special_tokens: Mapping[str, str], added_tokens: Collection[str]
    ) -> None:
        """Some models have a second template, `tool_source`, for chats with tools."""
        self._template = ChatTemplate(source, special_tokens)
        self._tool_template = ToolTemplate(ChatTemplate(tool_source, special_tokens))
        self._shows_second_system_message = _shows_second_system_message(self._template)
        self._drops_later_system_message = _drops_later_system_message(self._template)
        self.calls = self._tool_template.call_format

        in_template = format_in_template(self._template)
        known = in_template or format_in_vocabulary(added_tokens)
        self.expects_thinking = in_template is not None  # Only then does a grammar leave room for it.
        self.has_thinking = known is not None
        # Any model may be told to think between the usual tags, and what it writes there is no call.
        self.thinking = known or THINK

    def render(self, chat: Conversation) -> RenderedChat:
        chat = _with_turn_settled(chat)
        if (effort := self.thinking.efforts.get(chat.reasoning_effort or "")) is not None:
            chat = replace(chat, reasoning_effort=effort)
        if not self._shows_second_system_message:
            chat = _with_one_system_message(chat)
        if self._drops_later_system_message:
            chat = _with_later_system_messages_from_the_user(chat)
        if not chat.continue_final_message:
            text = self._render(chat)
            return RenderedChat(text, answer_start(self.thinking, text, None), continues=False)

        *earlier, last = chat.messages
        marked = self._render(replace(chat, messages=[*earlier, replace(last, content=last.content + _CUT)]))
        text, found, rest = marked.rpartition(_CUT.strip())
        if not found:
            complaint = "continue_final_message cannot be met: the chat template leaves the last message out"
            raise InvalidRequest(complaint, "continue_final_message")
        text = text if rest.startswith(" ") else text.rstrip()
        return RenderedChat(text, answer_start(self.thinking, text, last.content), bool(last.content))

    def _render(self, chat: Conversation) -> str:
        return (self._tool_template if chat.involves_tools else self._template).render(chat)


def _with_turn_settled(chat: Conversation) -> Conversation:
    """Clients also send these two fields among the template's variables."""
    continues, adds = chat.continue_final_message, chat.add_generation_prompt
    if not (chat.template_kwargs or continues):
        return chat
    kwargs = read_kwargs(chat.template_kwargs)
    continues = _switch(kwargs, "continue_final_message", continues) or False
    adds = _switch(kwargs, "add_generation_prompt", adds)
    if continues and adds:
        complaint = "continue_final_message and add_generation_prompt cannot both be true"
        raise InvalidRequest(complaint, "continue_final_message")
    return replace(chat, continue_final_message=continues, add_generation_prompt=False if continues else adds)


def _switch(kwargs: Mapping[str, object], name: str, otherwise: bool | None) -> bool | None:
    if (value := kwargs.get(name)) is None:
        return otherwise
    if not isinstance(value, bool):
        raise InvalidRequest(f"chat_template_kwargs.{name} must be true or false", "chat_template_kwargs")
    return value


def _shows_second_system_message(template: ChatTemplate) -> bool:
    return bool(_shows_every_message(template, "system", "system", "user"))


def _drops_later_system_message(template: ChatTemplate) -> bool:
    """Such a template loses one in silence. One that refuses it tells the client so itself."""
    roles = ("system", "user", "assistant")
    if not _shows_every_message(template, *roles, "user", "user"):
        return False
    return _shows_every_message(template, *roles, "system", "user") is False


def _shows_every_message(template: ChatTemplate, *roles: str) -> bool | None:
    """Returns None if the template refuses a chat with these roles."""
    messages = [ConversationMessage(role, f"message {number}") for number, role in enumerate(roles)]
    try:
        text = template.render(Conversation(messages))
    except InvalidRequest:
        return None
    return all(message.content in text for message in messages)


def _with_one_system_message(chat: Conversation) -> Conversation:
    """Agents often begin with both a system message and a developer message."""
    leading = list(takewhile(lambda message: message.role in _SYSTEM_ROLES, chat.messages))
    if len(leading) < 2:
        return chat
    joined = replace(leading[0], content="\n\n".join(message.content for message in leading))
    return replace(chat, messages=[joined, *chat.messages[len(leading) :]])


def _with_later_system_messages_from_the_user(chat: Conversation) -> Conversation:
    first, *later = chat.messages
    later = [replace(message, role="user") if message.role in _SYSTEM_ROLES else message for message in later]
    return replace(chat, messages=[first, *later])
