"""How each family of models writes a tool call.

A format is data. The same few lines detect it in a chat template (`tool_format`), make its grammar
(`schemas.calls`) and parse it (`router.outputs.markers`). Each is written as the model writes it, with
`$name`, `$id`, `$arguments`, `$key` and `$value` for what varies. The parser is lenient about white space.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property

# A tag may be one token of a model's vocabulary, or several.
TAG = re.compile(r"<[^<>\s$]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class CallFormat:
    head: str  # one call, up to its arguments
    tail: str = ""  # the rest of it, after them
    other_heads: tuple[str, ...] = ()  # as right as `head`
    misspelt_heads: tuple[str, ...] = ()  # understood, but never allowed by a grammar
    before: str = ""  # before an answer's first call
    between: str = ""
    after: str = ""  # after its last call
    end_token: str = ""  # ends an answer that has calls, even if the model's config does not list it
    optional_token: str = ""  # a special token that may come first
    # Arguments are a JSON object, unless one of the next two is set.
    pair: str = ""  # They are written one by one like this, with text values bare.
    quote: str = ""  # They are JSON with bare keys, and with text between two of these, unescaped.
    several: bool = True  # whether a grammar lets an answer have more than one call
    one_a_message: bool = False  # The template shows only one call of an earlier message.
    past_id: str = ""  # what the template needs as the id of an earlier call, in `str.format`'s syntax

    @cached_property
    def opener(self) -> str:
        """The tag that ends an answer's text and begins its calls. If empty, calls are the whole answer."""
        tag = TAG.match(self.before + self.head)
        shared = tag and all((self.before + head).startswith(tag[0]) for head in self.other_heads)
        return tag[0] if tag and shared else ""

    @cached_property
    def tags(self) -> frozenset[str]:
        texts = (self.head, self.tail, self.before, self.after, self.pair, self.quote)
        return frozenset(TAG.findall(" ".join([*texts, *self.other_heads, *self.misspelt_heads])))

    @property
    def in_object(self) -> bool:
        """Whether a call is one JSON object, which holds its name and its arguments."""
        return "{" in self.head

    def write(self, *calls: tuple[str, str]) -> str:
        """Writes calls, each a name and arguments that are already in this format's syntax."""
        written = (self.head.replace("$name", name) + arguments + self.tail for name, arguments in calls)
        return self.before + self.between.join(written) + self.after

    def one_argument(self, key: str, value: str) -> str:
        if self.pair:
            return self.pair.replace("$key", key).replace("$value", value)
        return f"{{{key}:{value}}}" if self.quote else f'{{"{key}": {value}}}'


_OBJECT = '{"name": "$name", "arguments": '

HERMES = CallFormat(f"<tool_call>\n{_OBJECT}", "}\n</tool_call>", between="\n")  # also Qwen2.5 and Qwen3
QWEN_XML = CallFormat(  # Qwen3-Coder and Qwen3.5
    "<tool_call>\n<function=$name>\n",
    "</function>\n</tool_call>",
    misspelt_heads=("<function=$name>\n",),
    between="\n",
    pair="<parameter=$key>\n$value\n</parameter>\n",
)
LLAMA = CallFormat(
    '{"name": "$name", "parameters": ',
    "}",
    misspelt_heads=(_OBJECT,),
    between="; ",
    optional_token="<|python_tag|>",
    several=False,
    one_a_message=True,
)
MISTRAL_LIST = CallFormat(
    _OBJECT, "}", before="[TOOL_CALLS][", between=", ", after="]", past_id="{number:09}"
)
MISTRAL = CallFormat(
    "[TOOL_CALLS]$name[ARGS]", other_heads=("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]",), past_id="{number:09}"
)
DEEPSEEK = CallFormat(
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    after="<｜tool▁calls▁end｜>",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
HARMONY = CallFormat(  # gpt-oss. Each head follows the header of `thinking.HARMONY`.
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
    other_heads=(" to=functions.$name<|channel|>commentary json<|message|>",),
    misspelt_heads=(
        "<|channel|>$id to=functions.$name<|message|>",
        "<|channel|>$id to=functions.$name $id<|message|>",
        "<|channel|>$id to=functions.$name <|constrain|>$id<|message|>",
        " to=functions.$name<|channel|>$id<|message|>",
        " to=functions.$name<|channel|>$id <|constrain|>$id<|message|>",
    ),
    end_token="<|call|>",
    several=False,
    one_a_message=True,
)
GEMMA = CallFormat("<|tool_call>call:$name", "<tool_call|>", quote='<|"|>', end_token="<|tool_response>")
GLM = CallFormat(
    "<tool_call>$name\n",
    "</tool_call>",
    between="\n",
    end_token="<|observation|>",
    pair="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
)
GLM_COMPACT = replace(GLM, head="<tool_call>$name", between="", pair=GLM.pair.replace("\n", ""))
KIMI = CallFormat(
    "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
    past_id="functions.{name}:{number}",
)
GRANITE = CallFormat(_OBJECT, "}", before="<|tool_call|>[", between=", ", after="]")

# In the order in which they are tried on a template. Llama's has no tags, so it comes last.
FORMATS = (
    HERMES,
    QWEN_XML,
    MISTRAL_LIST,
    MISTRAL,
    DEEPSEEK,
    DEEPSEEK_R1,
    HARMONY,
    GEMMA,
    GLM,
    GLM_COMPACT,
    KIMI,
    GRANITE,
    LLAMA,
)
# The format for a model that learns of tools only from instructions in its prompt. It may make just one call,
# because such a model would otherwise keep calling until max_tokens.
PROMPTED = replace(HERMES, several=False)
