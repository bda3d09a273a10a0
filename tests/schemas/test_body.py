"""Bodies and files of lines, as people really save them."""

import io
import json

import pytest

from rollserve_engine.schemas.body import decode_body, read_lines
from rollserve_engine.schemas.request import InvalidRequest

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def decode(data, content_type="application/json", **form):
    return decode_body(data, content_type, form, json.loads)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_unicode_encoding_gives_the_same_document(encoding):
    long = "é" * 100_000
    for content_type in ("application/json", "text/plain", None):
        data = f'\n{{"padding": "{long}", "inputs": "é"}}'.encode(encoding)
        assert decode(data, content_type) == {"padding": long, "inputs": "é"}
    assert decode("{a prompt é}".encode(encoding), "text/plain") == {"inputs": "{a prompt é}"}


def test_latin_1_is_read_only_where_it_is_declared():
    data = '"é€"'.encode("cp1252")
    assert decode(data, 'application/json; Charset="ISO-8859-1"') == "é€"
    with pytest.raises(InvalidRequest, match="not valid UTF-8, at byte 1"):
        decode(data)


def test_a_form_stands_for_a_document():
    form = {"inputs": b"true", "parameters": b'{"seed": 1}', "stream": b"false"}
    assert decode(b"", "multipart/form-data", **form) == {"inputs": "true", "parameters": {"seed": 1}, "stream": False}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_come_as_utf_8_without_the_blank_ones(encoding):
    file = io.BytesIO('\r\n"é\u2028"\r\n \r\n2'.encode(encoding))
    assert list(read_lines(file)) == ['"é\u2028"\n'.encode(), b"2"]


def test_a_bad_byte_stays_in_its_own_line():
    assert list(read_lines(io.BytesIO(b'\xef\xbb\xbf1\n"\xff"\n3'))) == [b"1\n", b'"\xff"\n', b"3"]
