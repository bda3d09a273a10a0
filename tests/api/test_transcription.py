"""whisper-tiny through a real server, with OpenAI's and Hugging Face's clients, against transformers."""

import re
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy
import openai
import pytest
import transformers

from rollserve_engine.tasks.speech.audio import decode_audio
from tests.support.server import Server
from tests.support.sound import RATE, STORY, write_sound

pytestmark = pytest.mark.slow

MODEL = "openai/whisper-tiny"
SAMPLES = decode_audio("story", STORY, RATE)
OPENING = SAMPLES[: 8 * RATE]
WAV = write_sound(OPENING)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), "-m", MODEL) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def audio(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=server.client).audio


@pytest.fixture(scope="module")
def judge():
    pipeline = transformers.pipeline("automatic-speech-recognition", MODEL, device="cpu")

    def transcribe(samples, timestamps=None, prompt=None, **options):
        if prompt:
            options["prompt_ids"] = pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        floats = samples.astype(numpy.float32) / 32768
        return pipeline(floats, return_timestamps=timestamps, generate_kwargs={"num_beams": 1, **options})

    return transcribe


def transcribe(audio, data=WAV, **fields):
    return audio.transcriptions.create(model=MODEL, file=("speech", data), **fields)


def words(text):
    return re.findall(r"\w+", text.lower())


def test_short_files_give_the_text_of_transformers(audio, judge):
    expected = judge(OPENING)["text"].strip()
    assert "stands at the end of the harbor" in expected
    reply = transcribe(audio)
    assert (reply.text, reply.usage.seconds) == (expected, 8)
    for form in (("mp3", "mp3", 44100, "stereo"), ("flac", "flac", 48000)):
        assert words(transcribe(audio, write_sound(OPENING, *form), language="en-US").text) == words(expected)
    prompt = "the old light-house; no capitals here"
    assert transcribe(audio, prompt=prompt).text == judge(OPENING, prompt=prompt)["text"].strip()
    translated = audio.translations.create(model=MODEL, file=WAV, response_format="text")
    assert translated == judge(OPENING, task="translate")["text"].strip() + "\n"


def test_a_long_file_gives_the_phrases_of_transformers_and_lets_a_short_one_by(audio, judge):
    expected = judge(SAMPLES, timestamps=True)
    with ThreadPoolExecutor() as threads:
        long = threads.submit(transcribe, audio, STORY, response_format="verbose_json")
        assert transcribe(audio).text == transcribe(audio).text
    reply = long.result()
    assert (reply.language, reply.duration > 35) == ("english", True)
    assert reply.text == expected["text"].strip()
    assert "in the afternoon" in reply.text
    times = [time for segment in reply.segments for time in (segment.start, segment.end)]
    assert times == pytest.approx([time for chunk in expected["chunks"] for time in chunk["timestamp"]], abs=0.3)

    *deltas, done = transcribe(audio, STORY, stream=True)
    assert len(deltas) == len(reply.segments)
    assert "".join(event.delta for event in deltas) == done.text == reply.text


def test_subtitles_silence_and_seeds(audio):
    first = transcribe(audio, response_format="verbose_json", timestamp_granularities=["segment"]).segments[0]
    cue = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
    assert transcribe(audio, response_format="vtt").startswith(f"WEBVTT\n\n{cue}\n{first.text.strip()}\n\n")
    assert transcribe(audio, response_format="srt").startswith(f"1\n{cue.replace('.', ',')}\n{first.text.strip()}\n\n")
    assert transcribe(audio, write_sound(numpy.zeros(40 * RATE))).text == ""
    sampled = {transcribe(audio, temperature=0.7, extra_body={"seed": 1}).text for _ in range(2)}
    assert len(sampled) == 1


def test_invocations_takes_a_file_as_hugging_faces_client_sends_it(server, judge):
    client, expected = huggingface_hub.InferenceClient(f"{server.url}/invocations"), judge(OPENING, timestamps=True)
    assert client.automatic_speech_recognition(WAV).text == judge(OPENING)["text"]
    reply = client.automatic_speech_recognition(WAV, extra_body={"return_timestamps": True})
    assert [chunk.text for chunk in reply.chunks] == [chunk["text"] for chunk in expected["chunks"]]
    refused = server.post({"inputs": "/a/path.wav"})
    assert (refused.status_code, "never opened" in refused.text) == (424, True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"data": b"not sound"}, "`file` is damaged"),
        ({"data": b"", "stream": True}, "`file` is empty"),
        ({"language": "klingon"}, "`language`"),
        ({"response_format": "diarized_json"}, "`response_format`"),
        ({"response_format": "srt", "stream": True}, "`stream`"),
        ({"timestamp_granularities": ["word"]}, "words are not timed"),
        ({"include": ["logprobs"]}, "include"),
        ({"temperature": -1}, "`temperature`"),
    ],
)
def test_a_bad_request_is_told_why(audio, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(audio, **fields)


def test_a_body_with_no_file_is_told_how_to_send_one(server):
    reply = server.post({"file": "a.wav"}, "/v1/audio/transcriptions")
    assert (reply.status_code, "multipart" in reply.json()["error"]["message"]) == (400, True)
