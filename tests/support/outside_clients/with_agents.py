"""Runs an agent of openai-agents with one tool, whole and streamed. Takes a model and a tool choice."""

import asyncio
import json
import sys
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool


@function_tool
def weather(city: Literal["Paris", "Lima"]) -> str:
    """Says what the weather is like in a city."""
    return f"It is raining in {city}."


async def main(model, tool_choice):
    # A model that was not trained on tools must be made to call one. Otherwise every setting is the default.
    forced = ModelSettings(tool_choice=tool_choice, parallel_tool_calls=False, temperature=0, max_tokens=60)
    settings = {} if tool_choice == "auto" else {"model_settings": forced}
    # The SDK reads what comes before a name's first slash as its provider.
    agent = Agent(
        name="Forecaster", instructions="Be brief.", model=f"openai/{model}", tools=[weather], **settings
    )
    question = "What is the weather like in Paris?"
    whole, streamed = await Runner.run(agent, question), Runner.run_streamed(agent, question)
    async for _ in streamed.stream_events():
        pass
    return [
        {
            "results": [item.output for item in run.new_items if item.type == "tool_call_output_item"],
            "answer": run.final_output,
        }
        for run in (whole, streamed)
    ]


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(*sys.argv[1:]))))
