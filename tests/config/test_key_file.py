"""The file of named keys, as people write it."""

import hashlib
from pathlib import Path

import pytest

from rollserve.config.findings import has_error
from rollserve.config.keys import parse_keys
from rollserve.config.properties import ConfigError
from rollserve.config.server import load_server_config
from rollserve.config.settings.server import ServerSettings

GOOD = '[ann]\nkey = "s3cret"\n'


def parse(text, encoding="utf-8"):
    return parse_keys(text.encode(encoding), Path("/keys.toml"), ServerSettings(api_key="s3cret-own"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_and_its_digest_are_the_same_key_however_the_file_is_saved(encoding):
    digest = hashlib.sha256(b"s3cret").hexdigest().upper()
    assert parse(f'[ann]\r\nkey_sha256 = "{digest}"\r\n', encoding) == (parse(GOOD)[0], [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[ann]\nkey = s3cret\n", "keys.toml:2: this is not valid TOML"),
        ('[ann]\nkey = "s3cret', "not valid TOML"),
        ('s3cret = "ann"\n', "entry 1 is not a table"),
        ("[ann]\ns3cret = true\n", "field 1 is not known"),
        ("a = {s3cret = 1, s3cret = 2}\n", "not valid TOML"),
        ("[ann]\n", "either key or key_sha256"),
        ('[ann]\nkey = ""\n', "key must be"),
        ('[ann]\nkey_sha256 = "s3cret"\n', "64 hexadecimal digits"),
        (f'[ann]\nkey_sha256 = "{hashlib.sha256().hexdigest()}"\n', "an empty key"),
        ('[ann.lee]\nkey = "s3cret"\n', "in quotes"),
        (GOOD + "max_request = 1\n", "did you mean max_requests?"),
        (GOOD + "max_requests = 0\n", "1 or more"),
        (GOOD + 'models = "m"\n', "models must be a list"),
        (GOOD + GOOD.replace("ann", "bob"), "[bob] has the same key as [ann]"),
        ('[ann]\nkey = "s3cret-own"\n', "the same key as api_key"),
    ],
)
def test_a_mistake_is_named_without_the_secret(text, cause):
    findings = parse(text)[1]
    said = "\n".join(map(str, findings))
    assert has_error(findings)
    assert cause in said
    assert "s3cret" not in said


@pytest.mark.parametrize(
    ("line", "cause"), [("api_keys_file=none.toml", "cannot read"), ("api_key_file=k", "did you mean api_keys_file")]
)
def test_a_missing_file_or_a_misspelt_setting_stops_the_start(tmp_path, line, cause):
    (tmp_path / "config.properties").write_text(line)
    with pytest.raises(ConfigError, match=cause):
        load_server_config(None, [], {"MODEL_SERVER_HOME": str(tmp_path)})
