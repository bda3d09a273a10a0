"""Agent frameworks finish a run with a tool. They take seconds to import, so each test imports its own."""

import asyncio
import re
import subprocess
import sys

import pydantic
import pytest

from tests.support.checkpoints import from_hub
from tests.support.server import REPOSITORY, write_properties

pytestmark = pytest.mark.slow

KEY = "ann-0123456789abcdef"
TURN = '«<think>Hm.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>»'
ANSWER = "It is snowing in Oslo, says weather."


class Place(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """The weather in a city now."""
    return {"Oslo": "snowing"}[city]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_openai_agents(server, stream, stored):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
            model = agents.OpenAIResponsesModel("m", client)
            agent = agents.Agent("a", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)])
            typed = await agents.Runner.run(agents.Agent("b", model=model, output_type=Place), '«{"city": "Oslo"}»')
            if not stream:
                return typed, await agents.Runner.run(agent, TURN, auto_previous_response_id=stored)
            result = agents.Runner.run_streamed(agent, TURN, auto_previous_response_id=stored)
            assert [event async for event in result.stream_events()]
            return typed, result

    assert [result.final_output for result in asyncio.run(run())] == [Place(city="Oslo"), ANSWER]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["responses", "messages"])
def test_pydantic_ai(server, stream, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if api == "responses":
        model = OpenAIResponsesModel("m", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY))
    else:
        model = AnthropicModel("m", provider=AnthropicProvider(base_url=server.url, api_key=KEY))

    async def run(agent, text):
        if not stream:
            return (await agent.run(text)).output
        async with agent.run_stream(text) as result:
            return await result.get_output()

    async def both():
        typed = await run(Agent(model, output_type=Place), TURN.replace("weather", "final_result"))
        return typed, await run(Agent(model, instructions="Be brief.", tools=[weather]), TURN)

    assert asyncio.run(both()) == (Place(city="Oslo"), ANSWER)


def outputs_of(page, server):
    """What each of a page's programs prints."""
    return [
        subprocess.check_output([sys.executable, "-c", program.replace("http://127.0.0.1:8080", server.url)], text=True)
        for program in re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    ]


def test_the_guides_programs_run_on_its_model(start, tmp_path):
    guide = (REPOSITORY / "docs/agent.md").read_text()
    name, model_id = re.search(r"rollserve serve -m (\w+)=(\S+)", guide).groups()
    write_properties(tmp_path / "models" / name / "serving.properties", {"option.model_id": from_hub(model_id)})
    outputs = outputs_of(guide, start().ready())
    assert ["17" in output for output in outputs] == [True] * 3, outputs  # Only the tool knows this number.


def test_the_examples_of_both_pages_run_on_their_model(start, tmp_path):
    model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = {"option.model_id": from_hub(model_id), "option.served_model_name": model_id}
    write_properties(tmp_path / "models/m/serving.properties", settings | {"option.max_output_len": 32})
    server = start().ready()
    *text, cached = outputs_of((REPOSITORY / "docs/responses.md").read_text(), server)[0].split()
    count, *reply = outputs_of((REPOSITORY / "docs/anthropic.md").read_text(), server)[0].split()
    assert (bool(text), int(cached) >= 16, int(count) > 8, bool(reply)) == (True, True, True, True)
