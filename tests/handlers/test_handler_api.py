"""The classes and functions that a model.py imports."""

import datetime
import struct
import subprocess
import sys

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from djl_python import Input, Output, PairList
from djl_python.encode_decode import decode, encode
from djl_python.np_util import from_nd_list, to_nd_list


def request(data, **properties):
    inputs = Input()
    inputs.content.add("data", bytearray(data))
    inputs.properties.update(properties)
    return inputs


def test_every_module_imports_without_the_heavy_libraries():
    code = (
        "import pkgutil, sys, djl_python;"
        "[__import__(m.name) for m in pkgutil.walk_packages(djl_python.__path__, 'djl_python.')];"
        "print(*{'torch', 'transformers', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_pair_list_keeps_order_and_repeats():
    pairs = PairList()
    for key, value in [("a", 1), (None, 2), ("a", 3), ("b", None)]:
        pairs.add(key, value)
    pairs.add(pair=("c", 0), index=0)
    assert (pairs.get_keys(), pairs.get_values()) == (["c", "a", None, "a"], [0, 1, 2, 3])
    assert (pairs.get("a"), pairs.get("b"), pairs.key_at(1), pairs.size()) == (1, None, "a", 4)


def test_properties_ignore_case_even_in_a_dict_that_a_test_has_put_there():
    inputs = Input()
    assert (inputs.is_empty(), inputs.get_as_bytes(), inputs.get_property("a")) == (True, None, None)
    inputs.properties = {"Content-Type": "text/plain"}
    assert inputs.get_property("content-type") == "text/plain"


def test_json_takes_numpy_and_dates():
    value = {"a": numpy.float32(0.5), "b": numpy.arange(2), "c": datetime.date(2020, 1, 2)}
    assert b"".join(Output().add_as_json(value).content.value_at(0).split()) == b'{"a":0.5,"b":[0,1],"c":"2020-01-02"}'
    assert Output.binary_encode({"last": True}) == b"\0\1\0\0\0\4last\0\0\0\4True"


@given(
    st.lists(
        arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, min_side=0))
    )
)
def test_arrays_survive_both_formats(originals):
    for encoded in (to_nd_list(originals), Output().add_as_npz(originals).content.value_at(0)):
        for decoded, original in zip(from_nd_list(encoded), originals, strict=True):
            assert decoded.dtype.name == original.dtype.name
            numpy.testing.assert_array_equal(decoded, original)


def test_the_bytes_of_an_ndlist():
    head = b"\0\0\0\1\0\4NDAR\0\0\0\3\0\0\7default\0\5INT32" + struct.pack(">iqih", 1, 1, 1, ord("?"))
    assert to_nd_list(numpy.array([1], "int32")) == head + b"<\0\0\0\4\1\0\0\0"
    assert from_nd_list(head + b">\0\0\0\4\0\0\0\1")[0].tolist() == [1]
    with pytest.raises(ValueError, match="not a whole NDList"):
        from_nd_list(head)


@pytest.mark.parametrize(
    ("data", "content_type", "document"),
    [
        (b'\xef\xbb\xbf{"a": 1}', "application/json; charset=utf-8", {"a": 1}),
        (b"", None, {"inputs": ""}),
        (b"hi", "Text/Plain", {"inputs": ["hi"]}),
        (b'\xef\xbb\xbfinputs\r\n"a,\nb"\r\nc\r\n', "text/csv", {"inputs": ["a,\nb", "c"]}),
        (b"question,context\nq,c", "text/csv", {"inputs": [{"question": "q", "context": "c"}]}),
        (b"\0", "audio/wav", {"inputs": b"\0"}),
    ],
)
def test_decode(data, content_type, document):
    assert decode(request(data), content_type) == document


@pytest.mark.parametrize(
    ("prediction", "accept", "content_type", "data"),
    [
        ("a", None, "application/json", b'"a"'),
        ("a", "text/plain", "application/json", b'"a"'),
        (numpy.array(1), "*/*", "application/json", b"1"),
        ([{"label": "a,b", "score": 1}], "text/csv", "text/csv", b'label,score\r\n"a,b",1\r\n'),
        ([numpy.array(1)], "tensor/ndlist", "tensor/ndlist", to_nd_list([numpy.array(1)])),
    ],
)
def test_encode(prediction, accept, content_type, data):
    encode(output := Output(), prediction, accept)
    assert (output.get_property("Content-Type"), output.content.value_at(0)) == (content_type, data)
