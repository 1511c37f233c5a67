"""Every Python sample runs. A page's samples share their names, as a reader's session would."""

import re
from contextlib import closing
from unittest.mock import patch

import pytest
from openai import OpenAI
from transformers import AutoModelForCausalLM

from minillm import LLM, SamplingParams
from minillm.course import tiny_model
from minillm.model.families import FAMILIES
from tests.docs.samples import PAGES, blocks_of, commands_of
from tests.helpers import complete, greedy, ids, make_llm
from tests.model.adapters import Q_PROJ, Adapted
from tests.server.servers import connect, start
from tests.text.templates import model_with_tools

pytestmark = pytest.mark.real_model
SERVER = "http://127.0.0.1:8000"
WITH_A_SERVER = ["routes.md", "serving.md"]
PRINTS = {
    "README.md": " Paris. Paris is the largest",
    "api.md": "[('a', 0, 4)]",
    "architecture.md": " Paris. Paris is the largest",
    "constraints.md": '{"city": "',
}


def run(page, names):
    for code in blocks_of(page, "python"):
        exec(compile(code, page, "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page, "python") and page not in WITH_A_SERVER]
)
def test_a_page_runs_and_its_engines_generate(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"LLM": LLM}  # what the short samples take for granted
    if page == "models.md":
        Adapted(tiny_model()).add_lora(Q_PROJ).save(tmp_path / "my-adapter")
    if page == "training.md":
        model = AutoModelForCausalLM.from_pretrained(tiny_model())
        names |= {"llm": make_llm(), "model": model, "prompts": ["a"], "params": SamplingParams()}
    with patch.dict(FAMILIES):
        run(page, names)
    assert PRINTS.get(page, "") in capsys.readouterr().out
    engines = [each for each in names.values() if isinstance(each, LLM)]
    assert engines or page in PRINTS
    for llm in engines:
        with llm:
            assert len(complete(llm, ids(5), greedy(3)).token_ids) == 3
    names.clear()  # its functions refer to it, so it would wait for the collector


def test_the_clients_of_the_real_model(capsys):
    [streaming] = blocks_of("serving.md", "python")
    parsing, _ = blocks_of("routes.md", "python")
    [query] = blocks_of("serving.md", "text")
    commands = commands_of("serving.md")
    [[model, *flags]] = [words[2:] for words in commands if words[:2] == ["minillm", "serve"]]
    with start("--served-model-name", model, *flags, model=model) as server:
        exec(streaming.replace(SERVER, server.url), {})
        assert capsys.readouterr().out.strip()
        names = {}
        exec(parsing.replace(SERVER, server.url), names)
        with closing(connect(server)) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
    [metric] = re.findall(r"vllm:\w+", query)
    assert f"\n{metric}{{" in metrics
    assert isinstance(names["answer"].choices[0].message.parsed, names["City"])


def test_the_tool_call(tmp_path):
    """A tiny model stands in for Qwen. It would never end a string, so the city is limited."""
    _, calling = blocks_of("routes.md", "python")
    calling = calling.replace('{"type": "string"}', '{"enum": ["Paris"]}')
    folder = model_with_tools(tmp_path / "model", "hermes")
    with start("--served-model-name", "Qwen/Qwen3-0.6B", model=folder) as server:
        names = {"client": OpenAI(base_url=f"{server.url}/v1", api_key="none")}
        exec(calling, names)
    assert names["messages"][-1]["content"] == "It is dry in Paris."
