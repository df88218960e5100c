"""Small chat templates in the shape of each family's own, and models that use them.

Each keeps what makes its family hard: how it takes a call's arguments and ids, and what it leaves out.
"""

import json
from dataclasses import dataclass
from functools import cache

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from router.inputs import call_formats as formats
from router.inputs.prompts import encode_all
from router.inputs.request import GenerationRequest
from router.inputs.schemas.grammar import constraints_of, write_grammar
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.validation import LengthLimit
from router.outputs.answer import ParsedAnswer
from router.outputs.reading import AnswerReading
from router.outputs.tool_parser import merge_call_deltas
from tests.support.tokenizers import EOS, VOCAB_SIZE, exported


def template(turn, *, tools="{{ tools | tojson if tools }}", prompt="[assistant]", start="[assistant]"):
    """`turn` renders an assistant's message `m`, and may use `calls`, which are its functions."""
    return (
        f"{tools}{{% for m in messages %}}{{% if m.role == 'assistant' %}}"
        "{% set calls = (m.tool_calls or []) | map(attribute='function') | list %}"
        f"{start}{turn}</s>"
        "{% else %}[{{ m.role }}]{{ m.tool_call_id }}{{ m.content }}{% endif %}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def each_call(text, between=""):
    return f"{{% for c in calls %}}{{{{ {between!r} if not loop.first }}}}{text}{{% endfor %}}"


def each_argument(text):
    return f"{{% for key, value in c.arguments | items %}}{text}{{% endfor %}}"


NAME, JSON, TEXT = "{{ c.name }}", "{{ c.arguments | tojson }}", "{{ m.content }}"
THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
SWITCH = "{{ '<think>\n\n</think>\n\n' if enable_thinking is false"
OBJECT = f'{{"name": "{NAME}", "arguments": {JSON}'
NINE = "{{ raise_exception('ids have 9 characters') if m.tool_calls[loop.index0].id | length != 9 }}"
ID = "{{ m.tool_calls[loop.index0].id }}"
NEW_LINE = "{{ '\n' if m.content or not loop.first }}"
XML_CALLS = each_call(
    f"{NEW_LINE}<tool_call>\n<function={NAME}>\n"
    + each_argument(
        "<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
    )
    + "</function>\n</tool_call>"
)
GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, item in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(item) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ show(item) }}{% endfor %}]"
    "{% else %}{{ v | lower if v is boolean else v }}{% endif %}{% endmacro %}"
)
DEEPSEEK_CALLS = "{% if calls %}<｜tool▁calls▁begin｜>CALLS<｜tool▁calls▁end｜>{% endif %}"


@dataclass(frozen=True)
class Family:
    calls: formats.CallFormat
    source: str
    thinks: bool = False
    text_with_calls: bool = True


FAMILIES = {
    "qwen3": Family(
        formats.HERMES,
        template(
            THOUGHT + TEXT + each_call(f"{NEW_LINE}<tool_call>\n{OBJECT}}}\n</tool_call>"),
            prompt=f"[assistant]{SWITCH} }}}}",
        ),
        thinks=True,
    ),
    "qwen3-coder": Family(formats.QWEN_XML, template(TEXT + XML_CALLS)),
    "qwen3.5": Family(
        formats.QWEN_XML,
        template(THOUGHT + TEXT + XML_CALLS, prompt=f"[assistant]{SWITCH} else '<think>\n' }}}}"),
        thinks=True,
    ),
    "llama": Family(
        formats.LLAMA,
        template(TEXT + each_call(f'{{{{ "{{" }}}}"name": "{NAME}", "parameters": {JSON}}}')),
        text_with_calls=False,
    ),
    "mistral-nemo": Family(
        formats.MISTRAL_LIST,
        template(
            f"{TEXT}{{% if calls %}}[TOOL_CALLS]["
            + each_call(f'{NINE}{OBJECT}, "id": "{ID}"}}', ", ")
            + "]{% endif %}"
        ),
    ),
    "mistral-small": Family(
        formats.MISTRAL,
        template(
            "[THINK]{{ m.reasoning }}[/THINK]"
            + TEXT
            + each_call(f"{NINE}[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]{JSON}")
        ),
        thinks=True,
    ),
    "deepseek-v3.1": Family(
        formats.DEEPSEEK,
        template(
            TEXT
            + DEEPSEEK_CALLS.replace(
                "CALLS", each_call(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>")
            ),
            tools="",
        ),
    ),
    "deepseek-r1": Family(
        formats.DEEPSEEK_R1,
        template(
            THOUGHT
            + f"{{% if m.content is not none %}}{TEXT}{{% else %}}"
            + DEEPSEEK_CALLS.replace(
                "CALLS",
                each_call(
                    f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n"
                    "{{ '' + c.arguments }}\n```<｜tool▁call▁end｜>",
                    "\n",
                ),
            )
            + "{% endif %}",
            tools="",
            prompt="[assistant]<think>\n",
        ),
        thinks=True,
        text_with_calls=False,
    ),
    "gpt-oss": Family(
        formats.HARMONY,
        template(
            "{{ raise_exception('not both') if calls and m.content and m.thinking }}"
            "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
            "{% if calls %}{% set c = calls[0] %}"
            f"{{{{ ' ' }}}}to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
            f"{{% else %}}<|channel|>final<|message|>{TEXT}{{% endif %}}",
            tools="{{ reasoning_effort }}{{ tools | tojson if tools }}",
            start="<|start|>assistant",
            prompt="<|start|>assistant",
        ),
        thinks=True,
        text_with_calls=False,
    ),
    "gemma": Family(
        formats.GEMMA,
        GEMMA_VALUE
        + template(
            "<|channel>thought\n{{ m.reasoning }}\n<channel|>"
            + TEXT
            + each_call(f"<|tool_call>call:{NAME}{{{{ show(c.arguments) }}}}<tool_call|>")
        ),
        thinks=True,
    ),
    "glm": Family(
        formats.GLM,
        template(
            "\n<think>{{ m.reasoning_content }}</think>{{ '\n' + m.content if m.content }}"
            + each_call(
                f"{{{{ '\n' }}}}<tool_call>{NAME}\n"
                + each_argument(
                    "<arg_key>{{ key }}</arg_key>\n"
                    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>\n"
                )
                + "</tool_call>"
            )
        ),
        thinks=True,
    ),
    "glm-compact": Family(
        formats.GLM_COMPACT,
        template(
            TEXT
            + each_call(
                f"<tool_call>{NAME}"
                + each_argument(
                    "<arg_key>{{ key }}</arg_key>"
                    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>"
                )
                + "</tool_call>"
            )
        ),
    ),
    "kimi": Family(
        formats.KIMI,
        "{% set seen = [] %}"
        + template(
            f"{TEXT}{{% if calls %}}<|tool_calls_section_begin|>"
            + each_call(
                "{% set _ = seen.append(c.name) %}"
                f"<|tool_call_begin|>{ID}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
            )
            + "<|tool_calls_section_end|>{% endif %}"
        ),
    ),
    "granite": Family(
        formats.GRANITE, template(TEXT, tools="{{ 'Answer with <|tool_call|> ' ~ tools | tojson if tools }}")
    ),
}


@dataclass
class Message:
    reasoning: str
    text: str
    calls: list  # of names with their arguments
    finish: str


class Model:
    """A chat template on a byte-level tokenizer, where each tag is one special token or is spelt out."""

    def __init__(self, source, tags_are_tokens):
        plain = ModelTokenizer(exported("byte_level"), source).chat_format
        vocabulary = tokenizers.Tokenizer.from_str(exported("byte_level")["tokenizer"])
        if tags_are_tokens:
            tags = plain.calls.tags | (plain.thinking.tags if plain.has_thinking else set())
            vocabulary.add_special_tokens(sorted({*tags, plain.calls.end_token} - {""}))
        source_json = json.loads(vocabulary.to_str())
        if not tags_are_tokens:
            source_json["added_tokens"] = source_json["added_tokens"][:3]
        self.tokenizer = ModelTokenizer(
            exported("byte_level") | {"tokenizer": json.dumps(source_json)}, source
        )
        self.format = self.tokenizer.chat_format
        self._vocabulary = LLTokenizer(json.dumps(source_json), n_vocab=VOCAB_SIZE, eos_token=EOS)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, request):
        return encode_all(self.tokenizer, request, VOCAB_SIZE, LengthLimit(10**5, ""))[0]

    def read(self, request, token_ids, *, inline=False):
        """The message that the router makes of an answer."""
        reading = AnswerReading(self.tokenizer, frozenset({EOS}), inline_reasoning=inline)
        answer = reading.answer(
            request, self.prompt(request), request.max_tokens or 10**5, reading.stop_ids(request)
        )
        text, _ = answer.extend([*token_ids, EOS])
        parts = answer.parser.parts.take() if isinstance(answer, ParsedAnswer) else []
        calls = merge_call_deltas(call for part in parts for call in part.calls)
        return Message(
            "".join(part.reasoning for part in parts),
            text + "".join(part.text for part in parts),
            [
                (call.name, call.arguments if answer.finish == "length" else json.loads(call.arguments))
                for call in calls
            ],
            answer.finish,
        )

    def matcher(self, request):
        """The request's grammar, as a worker would follow it."""
        constraints = constraints_of(request, self.prompt(request).start)
        grammar = write_grammar(constraints, self.format, self.tokenizer.added_tokens)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, request, text):
        matcher, ids = self.matcher(request), self.encode(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def draw(self, request, rng):
        """An answer of random tokens that the grammar allows. Tags and signs are likelier, so it ends."""
        matcher, ids = self.matcher(request), []
        signs = {
            *self.tokenizer.added_tokens.values(),
            *self.encode('"'),
            *self.encode("}"),
            *self.encode("]"),
        }
        while True:
            allowed = [id_ for id_, bias in enumerate(matcher.compute_logit_bias()) if bias]
            [token] = rng.choices(allowed, [40 if id_ in signs else 1 for id_ in allowed])
            if token == EOS:
                return ids
            assert matcher.consume_token(token)
            ids.append(token)


@cache
def model(family, tags_are_tokens=True):
    return Model(FAMILIES[family].source, tags_are_tokens)


def asking(chat, **fields):
    return GenerationRequest(prompts=[chat], **fields)
