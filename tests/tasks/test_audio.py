"""Sound files as people have them, and files that are not sound."""

import io
import wave

import numpy
import pytest

from rollserve_engine.metadata.tasks import SPEECH, infer_task, task_unsupported_reason
from rollserve_engine.schemas.request import InvalidRequest
from rollserve_engine.tasks.speech import audio
from rollserve_engine.tasks.speech.audio import decode_audio
from tests.support.sound import RATE, write_sound


def tone(pitch, rate=RATE):
    return (8000 * numpy.sin(2 * numpy.pi * pitch * numpy.arange(2 * rate) / rate)).astype("<i2")


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s16le", 44100, "stereo"),
        ("wav", "pcm_s24le", 96000, "5.1"),
        ("wav", "pcm_f32le", 22050),
        ("wav", "pcm_u8", 11025),
        ("wav", "pcm_mulaw", 8000),
        ("mp3", "mp3", 44100, "stereo"),
        ("flac", "flac", 37800),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000, "stereo"),
        ("mp4", "aac", 44100),
        ("adts", "aac", 32000),
        ("aiff", "pcm_s16be", 44100),
    ],
    ids=lambda form: "-".join(map(str, form)),
)
def test_a_tone_keeps_its_pitch_and_its_length(form):
    samples = decode_audio("file", write_sound(tone(440), *form), RATE)
    assert len(samples) / RATE == pytest.approx(2, abs=0.1)
    assert numpy.abs(numpy.fft.rfft(samples[:RATE])).argmax() == 440
    assert samples.max() > 1500


def test_a_pitch_that_the_new_rate_cannot_hold_is_not_folded_into_speech():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 48000, 0, "NONE", ""))
        writer.writeframes(tone(15000, 48000).tobytes())
    assert numpy.abs(decode_audio("file", file.getvalue(), RATE)[100:-100]).max() < 20


def test_files_that_were_cut_off_or_joined_are_read():
    for form in (("wav", "pcm_s16le"), ("mp3", "mp3"), ("flac", "flac")):
        data = write_sound(tone(440), *form)
        assert 1.5 < len(decode_audio("file", data[:-1001], RATE)) / RATE < 2
    joined = write_sound(tone(440), "mp3", "mp3", 44100) + write_sound(tone(440), "mp3", "mp3", 22050, "stereo")
    assert len(decode_audio("file", joined, RATE)) / RATE == pytest.approx(4, abs=0.3)


def test_what_is_not_sound_is_refused_and_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(sound := write_sound(tone(440)))
    for data in (b"", b"some words", sound[:30], b"ffconcat version 1.0\nfile other.wav\n"):
        with pytest.raises(InvalidRequest, match=r"`file` is (empty|damaged)"):
            decode_audio("file", data, RATE)
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    with pytest.raises(InvalidRequest, match="longer than 1 s"):
        decode_audio("file", sound, RATE)


def test_only_whisper_is_recognised():
    assert infer_task({"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}) == SPEECH
    assert "built in for Whisper" in task_unsupported_reason(SPEECH, {"model_type": "wav2vec2"})
