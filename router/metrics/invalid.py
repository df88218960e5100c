"""Naming the field at fault in an invalid request, as a label.

A client can make an error name any field, by sending one that does not exist. So the labels are a fixed list.
"""

import re

from cluster.errors import BatonError, InvalidRequest, NotFound, TooLarge

INVALID_ERRORS = (InvalidRequest, NotFound, TooLarge)

_FIELDS = """
    body model prompt messages input instructions system tokens n best_of max_tokens min_tokens temperature
    top_p top_k min_p seed presence_penalty frequency_penalty repetition_penalty logit_bias stop
    stop_token_ids logprobs top_logprobs prompt_logprobs echo stream stream_options tools tool_choice
    response_format structured_outputs reasoning chat_template_kwargs truncate_prompt_tokens cache_salt
    priority query documents dimensions encoding_format top_n other
"""
FIELD_LABELS = tuple(_FIELDS.split())
# The other APIs' names for the same things.
_LABELS = {label: label for label in FIELD_LABELS} | {
    "chat": "messages",
    "inputs": "input",
    "token_ids": "prompt",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "json_schema": "response_format",
    "text": "response_format",
    "output_config": "response_format",
    "reasoning_effort": "reasoning",
    "thinking": "reasoning",
}
_OUTERMOST = re.compile(r"(?:sampling\.)?(\w*)")


def field_label(error: BatonError) -> str:
    if isinstance(error, NotFound):
        return "model"
    if not (isinstance(error, InvalidRequest) and error.field):
        return "body"
    outermost = _OUTERMOST.match(error.field)
    return _LABELS.get(outermost[1] if outermost else "", "other")
