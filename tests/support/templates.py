"""Small chat templates that treat tools as each family of models does."""

QWEN = """{% if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{% for message in messages %}
[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{% endfor %}
[assistant]{{ '<think>' if thinking }}"""

LLAMA = """{% if tools %}[tools]{{ tools | tojson }}{% endif %}
{% for message in messages %}
{% if message.tool_calls %}
{% set function = message.tool_calls[0].function %}
[assistant]{"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
{% else %}
[{{ 'ipython' if message.role == 'tool' else message.role }}]{{ message.content }}
{% endif %}
{% endfor %}
[assistant]"""

UNKNOWN = """{{ tools | tojson if tools }}
{% for message in messages %}
[{{ message.role }}]{{ message.content }}
{%- for call in message.tool_calls %}<function={{ call.function.name }}>{% endfor %}
{% endfor %}"""


def written(folder, source):
    (path := folder / "template.jinja").write_text(source)
    return str(path)
