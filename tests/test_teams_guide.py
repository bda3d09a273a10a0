"""The guide to several models and teams, followed as it is written."""

import re
import subprocess
import sys

import pytest

from tests.support.server import REPOSITORY, Server

pytestmark = pytest.mark.slow

GUIDE = (REPOSITORY / "docs/teams.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def run(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_guide_gives_what_it_says(tmp_path):
    files = dict(re.findall(r"```(?:properties|toml)\n# (\S+)\n(.*?)```", GUIDE, re.DOTALL))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    settings = dict(line.split("=") for line in files["config.properties"].splitlines())
    prepare, serve = (line.split() for line in block("sh").splitlines())

    run("-m", *prepare, cwd=tmp_path)
    with Server(tmp_path, *serve[2:], settings=settings) as server:
        server.ready(headers={"authorization": f"Bearer {settings['management_api_key']}"})
        assert run("-c", block("python").replace("http://127.0.0.1:8080", server.url)) == block("text")
        assert (len(server.workers("chat")), len(server.workers("drafts"))) == (0, 1)
        assert server.metric("key_refusals_total", key="research") == 1
