"""Makes a tool round trip and overflows the context, through each of LiteLLM's ways to reach Baton."""

import json
import sys

import litellm

PROVIDERS = ("openai", "hosted_vllm", "openai/responses", "anthropic")
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The weather", "parameters": CITY}}
]
QUESTION = [{"role": "user", "content": "What is the weather like in Paris?"}]


def ask(model, stream, messages, **more):
    reply = litellm.completion(
        model, messages, tools=TOOLS, stream=stream, temperature=0, max_tokens=200, **more
    )
    return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message


def round_trip(model, stream, tool_choice):
    message = ask(model, stream, QUESTION, tool_choice=tool_choice, parallel_tool_calls=False)
    results = [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": f"It is raining in {json.loads(call.function.arguments)['city']}.",
        }
        for call in message.tool_calls
    ]
    answer = ask(model, stream, [*QUESTION, message, *results], tool_choice="none")
    return {"results": [result["content"] for result in results], "answer": answer.content}


def overflow(model):
    try:
        litellm.completion(model, [{"role": "user", "content": "rain " * 9000}])
    except Exception as error:
        return type(error).__name__
    return None


def main(model, tool_choice):
    models = {provider: f"{provider}/{model}" for provider in PROVIDERS}
    return {
        provider: {
            "runs": [round_trip(name, stream, tool_choice) for stream in (False, True)],
            "overflow": overflow(name),
        }
        for provider, name in models.items()
    }


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
