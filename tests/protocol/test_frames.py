import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve_engine.protocol.config import EngineConfig
from rollserve_engine.protocol.frames import HEADER, VERSION, FrameReader, ProtocolError, encode
from rollserve_engine.protocol.generate import Cancel, Tokenize
from rollserve_engine.protocol.sampling_params import SamplingParams, TokenBias
from tests.support.server import REPOSITORY


@given(st.text(), st.integers(1, 200))
def test_messages_survive_being_cut_anywhere(text, size):
    messages = [
        Tokenize(1, [text, [2]], SamplingParams(3, logit_bias=[TokenBias(4, 0.5)])),
        Cancel(1),
        EngineConfig("p", 1, 1, extra={"k": text}),
    ]
    data, reader = encode(messages[:2]) + encode(messages[2:]), FrameReader()
    assert [message for at in range(0, len(data), size) for message in reader.feed(data[at : at + size])] == messages


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (HEADER.pack(VERSION + 1, 0), "version"),
        (HEADER.pack(VERSION, 1) + b"[", "unreadable"),
        (HEADER.pack(VERSION, 14) + b'[{" ":"Evil"}]', "Evil"),
    ],
)
def test_foreign_frames_are_refused(frame, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        list(FrameReader().feed(frame))


def test_the_worker_core_imports_with_the_standard_library_alone():
    modules = [
        "protocol.frames",
        "schemas.body",
        "schemas.chat.request",
        "schemas.openai.renderers",
        "metadata.machine",
        "metadata.architectures",
        "worker.__main__",
    ]
    code = "; ".join(f"import rollserve_engine.{module}" for module in modules)
    assert subprocess.run([sys.executable, "-S", "-E", "-c", code], cwd=REPOSITORY / "engines").returncode == 0
