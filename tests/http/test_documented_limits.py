"""The table of limits in the docs gives the values that the code enforces."""

import pytest

from rollserve_engine.schemas import constraints, json_schema, parameters, request
from rollserve_engine.schemas.chat import request as chat
from tests.support.server import REPOSITORY


@pytest.mark.parametrize(
    ("subject", "limit"),
    [
        ("Texts in a request", request.MAX_INPUTS),
        ("Messages in a chat", chat.MAX_MESSAGES),
        ("`tools`", chat.MAX_TOOLS),
        ("Stop strings", parameters.MAX_STOP_LENGTH),
        ("`stop_token_ids`", parameters.MAX_STOPS),
        ("`logit_bias`", parameters.MAX_BIASES),
        ("`top_logprobs`", parameters.MAX_ALTERNATIVES),
        ("`bad_sequences`", parameters.MAX_BAD_SEQUENCE_LENGTH),
        ("`no_repeat_ngram_size`", parameters.MAX_NGRAM_SIZE),
        ("schema", json_schema.MAX_SCHEMA_CHARACTERS),
        ("regex", constraints.MAX_CHARACTERS),
    ],
)
def test_the_table_has_the_limit(subject, limit):
    section = (REPOSITORY / "docs/reliability.md").read_text().partition("## Limits")[2]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")]
    (value,) = (row[2] for row in rows if subject in row[1])
    assert f"{limit:,}" in value.split()
