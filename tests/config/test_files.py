"""The grammar, and files as people save them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.config.model import examine_model_config
from rollserve.config.properties import ConfigError, Entry, parse_properties
from rollserve.config.reference import rewritten
from rollserve.config.server import examine_server_config
from rollserve.config.settings.model import ModelSettings
from rollserve.config.settings.server import ServerSettings
from rollserve.config.settings.table import rows
from tests.support.server import REPOSITORY

CLEAN = (
    "engine=Python\noption.model_id=s3://b/naïve model/\noption.dtype=fp16\noption.tgi_compat=true\nminWorkers=2\n"
    "option.flavour=mild\n"
)
KEYS = [row.key for table in (ModelSettings, ServerSettings) for row in rows(table).values()]
FRAGMENTS = [
    *[
        "0",
        "1",
        "-1",
        "max",
        "true",
        ".",
        ",",
        ";",
        ":",
        "/",
        "#",
        "'",
        '"',
        "=",
        "{",
        "}",
        "[",
        "\x00",
        "\n",
        "²",
        "٣",
        "e999",
        "nan",
        "http://",
        "PT",
        "S",
    ],
    "9" * 400,
    " ",
]


def test_javas_grammar_with_line_numbers():
    text = "a = 1\r\n# no \\\nb:2\r! c\nc 3\nf==1\nlong=x\\\n   y\\u00e9\\t\n\nbare\nurl=s3://b/k # kept "
    entries, findings = parse_properties(text, "f")
    assert not findings
    assert [(entry.key, entry.value, entry.origin) for entry in entries] == [
        *[("a", "1", "f:1"), ("b", "2", "f:3"), ("c", "3", "f:5"), ("f", "=1", "f:6")],
        *[("long", "xyé\t", "f:7"), ("bare", "", "f:10"), ("url", "s3://b/k # kept ", "f:11")],
    ]


def test_reading_goes_on_after_a_bad_escape():
    entries, findings = parse_properties("a=1\nb=C:\\users\n\nc=3\nd=\\u12", "f")
    assert [(entry.key, entry.origin) for entry in entries] == [("a", "f:1"), ("c", "f:4")]
    assert [finding.place for finding in findings] == [("f", 2), ("f", 5)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("latin-1"),
        CLEAN.replace("\n", " \r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("=", " = ").rstrip(),
        CLEAN.replace("=", "\xa0=\xa0").replace("\n", "\n\xa0\n"),
        CLEAN.replace("=", ": "),
        CLEAN.replace("true", "TRUE").replace("minWorkers", "option.min_workers").replace("fp16", "float16"),
        re.sub(".*=", lambda key: key[0].upper(), CLEAN),
        re.sub("=(.*)", r'="\1"', CLEAN),
        re.sub("=(.*)", r"=“\1”", CLEAN),
        re.sub("=(.*)", r"='\1'  # it's so", CLEAN),
        CLEAN.replace("\n", "  # why\n"),
        CLEAN.replace("=fp16", '="fp16 # why"').replace("=2", "=2#why"),
    ],
)
def test_files_as_people_save_them_mean_the_same(load, saved):
    assert load(saved).settings == ModelSettings(
        model_id="s3://b/naïve model/", dtype="fp16", tgi_compat=True, min_workers=2, extra={"flavour": "mild"}
    )


def test_what_only_looks_like_a_comment_or_a_placeholder_is_kept(load, tmp_path):
    (tmp_path / "run #3").mkdir()
    template = "{{ bos_token }} # {% for m in messages %}{{ m['content'] }}{% endfor %}"
    config = load(f'option.model_id=run #3\noption.chat_template={template}\noption.served_model_name=a#b\nq="a # b"')
    settings = config.settings
    assert (settings.model_id, settings.chat_template, settings.served_model_name) == ("run #3", template, "a#b")
    assert settings.given["q"] == '"a # b"'


@pytest.mark.parametrize("data", [CLEAN.encode("utf-16-le"), b"x" * (2 << 20)], ids=["no mark", "huge"])
def test_a_file_that_is_no_text_is_refused(load, data):
    with pytest.raises(ConfigError, match=r"serving\.properties:1: .*this is not a"):
        load(data)


@given(st.sampled_from(KEYS), st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join))
def test_any_value_is_read_or_refused_at_its_place(key, value):
    entries = [Entry(key, value, "f:1")]
    model, server = examine_model_config(None, entries, {}), examine_server_config(REPOSITORY / "none", entries, {})
    for config in (model, server.resolved):
        assert config.sources or "f:1" in [finding.origin for finding in config.findings] or any(server.model_defaults)
        assert config.in_force()


def test_the_reference_page_matches_the_tables():
    page = (REPOSITORY / "docs/configuration.md").read_text("utf-8")
    assert page == rewritten(page), "run `make docs`"
