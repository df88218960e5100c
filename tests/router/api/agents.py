"""A thinking model that calls tools, for the tests of Responses and Messages."""

import json
from contextlib import asynccontextmanager
from typing import Literal

import pydantic

from tests.router.api.harness import serving
from tests.support import templates
from tests.support.tokenizers import EOS, encoded, reference

KIND = "byte_level"
MODEL = "org/tiny"
CONTEXT = 2048
# It writes thinking and calls as Qwen3 does, and like Qwen3.5 it refuses a later system message.
TEMPLATE = """{% if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{% for message in messages %}
{{ raise_exception('the system message must come first') if message.role == 'system' and not loop.first -}}
[{{ message.role }}]
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["C", "F"] | None


ZURICH = {"city": "Zürich", "unit": "C"}


def call_text(name="Weather", arguments=ZURICH):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@asynccontextmanager
async def thinking_server(folder, **settings):
    template = templates.written(folder, TEMPLATE)
    async with serving(max_model_len=CONTEXT, chat_template=template, **settings) as server:
        say(server, "ok")
        yield server


def say(server, text, *then):
    """The model writes `text` a token at a time, and then stops unless told otherwise."""
    server.backend.play(encoded(KIND, text), *(then or [[EOS]]))


def last_prompt(server):
    return reference(KIND).decode(server.backend.last_request.prompt_ids)


async def post(server, path, body, headers=None):
    """The status, and the JSON body or the events. Each event's name must be its type."""
    async with server.http.post(path, json=body, headers=headers) as response:
        text = await response.text()
    if response.content_type != "text/event-stream":
        return response.status, json.loads(text)
    pairs = [chunk.split("\n") for chunk in text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return response.status, events
