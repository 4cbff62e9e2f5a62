"""The local API, called through OpenAI's client. Each test starts its own server on loopback."""

import base64
import contextlib
import http.client
import io
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import soundfile

from support.waiting import wait_until
from timbrel import Refused, TimbrelError
from timbrel.library.stacks import save_stack
from timbrel.library.voices import BuiltInVoice
from timbrel.types.stack import StackEntry
from timbrel_app.server import app as server_app
from timbrel_app.server.dispatch import Dispatcher
from timbrel_app.server.hosting import Server

TEXT = "Good night. Sleep well."
SPEECH_PATH = "/v1/audio/speech"
SHORT_BODY = json.dumps({"input": "Oh."})


@pytest.fixture
def base_url(engine):
    with Server(port=0).serving(engine) as url:
        yield url


@pytest.fixture
def client(base_url):
    with openai.OpenAI(base_url=base_url, api_key="none", max_retries=0) as openai_client:
        yield openai_client


def create_speech(client, text=TEXT, voice="john", response_format="pcm", **extra_fields):
    """Return the response body of a request with seed 1."""
    response = client.audio.speech.create(
        model="tts-1", voice=voice, input=text, response_format=response_format, extra_body={"seed": 1, **extra_fields}
    )
    return response.content


def decode_pcm(content):
    return np.frombuffer(content, "<i2") / 2**15


def send_request(base_url, method, path, body=None, headers=None):
    """Send a raw HTTP request, and return the response's status and body."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(base_url).netloc)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def test_every_response_format_encodes_same_take(client, engine):
    expected = engine.say(TEXT, "john", seed=1).samples
    assert np.allclose(decode_pcm(create_speech(client)), expected, atol=1e-4)
    for response_format, container in {"wav": "WAV", "flac": "FLAC", "mp3": "MP3", "opus": "OGG"}.items():
        content = create_speech(client, response_format=response_format)
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            samples = file.read()
            assert file.format == container
            assert file.samplerate == 24_000
            assert file.comment == "Synthetic speech"
        assert len(samples) == pytest.approx(len(expected), rel=0.1)
        assert samples.std() == pytest.approx(expected.std(), rel=0.1)


def test_request_applies_saved_voice_stack_and_speed(client, engine, flow_adapter):
    save_stack("Warm", [StackEntry(str(flow_adapter), 0.7)])
    engine.save_voice("Zoë", "john")
    samples = decode_pcm(create_speech(client, voice={"id": "zoë"}, stack="warm", speed=2))
    engine.set_adapters([(flow_adapter, 0.7)])
    assert np.allclose(samples, engine.say(TEXT, "john", seed=1, speed=2).samples, atol=1e-4)


def test_openai_voice_names_map_to_built_in_voices(client):
    john_audio = create_speech(client, "Oh.", "john")
    assert create_speech(client, "Oh.", "onyx") == john_audio
    assert create_speech(client, "Oh.", "alloy") != john_audio


def test_list_endpoints_return_voices_stacks_and_model(client, engine, flow_adapter):
    def list_ids(path):
        return [item["id"] for item in client.get(path, cast_to=object)["data"]]

    save_stack("Warm", [StackEntry(str(flow_adapter), 0.7)])
    engine.save_voice("Zoë", "john")
    assert list_ids("/audio/voices") == ["cori", "john", "linda", "Zoë"]
    assert list_ids("/audio/stacks") == ["Warm"]
    assert [model.id for model in client.models.list()] == ["timbrel"]


def test_sse_events_carry_same_audio(client):
    messages = create_speech(client, stream_format="sse").decode().strip().split("\n\n")
    events = [json.loads(message.removeprefix("data: ")) for message in messages]
    assert [event["type"] for event in events] == ["speech.audio.delta", "speech.audio.delta", "speech.audio.done"]
    assert b"".join(base64.b64decode(event["audio"]) for event in events[:-1]) == create_speech(client)


def test_disconnect_during_streaming_cancels_generation(client, engine):
    initial_token_count = engine.counters.tokens_fed
    text = " ".join(f"This is line {number}." for number in range(200))
    with client.audio.speech.with_streaming_response.create(model="x", voice="john", input=text) as response:
        assert next(response.iter_bytes())
        assert engine.busy
    wait_until(lambda: not engine.busy)
    assert engine.counters.tokens_fed - initial_token_count < len(text) / 2


@pytest.mark.parametrize(
    ("options", "expected_param", "expected_message"),
    [
        ({"text": "?!"}, None, "nothing to say"),
        ({"text": "a" * 4097}, "input", "4096"),
        ({"text": "你好"}, None, "cannot speak"),
        ({"response_format": "aac"}, "response_format", "'mp3', 'opus'"),
        ({"speed": 9}, "speed", "4"),
        ({"voice": str(BuiltInVoice("john").audio_path)}, "voice", "There is no voice"),
        ({"stack": "deeper"}, "stack", "There is no stack"),
    ],
)
def test_invalid_field_returns_openai_error(client, options, expected_param, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as exc_info:
        create_speech(client, **options)
    assert exc_info.value.param == expected_param
    assert exc_info.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "expected_status"),
    [
        pytest.param("POST", SPEECH_PATH, SHORT_BODY, {"Host": "example.org"}, 403, id="foreign-host"),
        pytest.param("POST", SPEECH_PATH, SHORT_BODY, {"Host": "127.0.0.1.example.org"}, 403, id="loopback-prefix"),
        pytest.param("POST", SPEECH_PATH, SHORT_BODY, {"Origin": "http://example.org"}, 403, id="foreign-origin"),
        pytest.param("POST", SPEECH_PATH, SHORT_BODY, {"Origin": "null"}, 403, id="null-origin"),
        pytest.param("GET", "/v1/audio/voices", None, {"Origin": "http://localhost:1"}, 403, id="other-port-origin"),
        pytest.param("POST", SPEECH_PATH, b"{" * 9999, {}, 400, id="invalid-json"),
        pytest.param("POST", SPEECH_PATH, None, {"Content-Length": server_app.MAX_BODY_BYTES + 1}, 413, id="too-large"),
        pytest.param("GET", "/v1/nothing", None, {}, 404, id="unknown-path"),
    ],
)
def test_rejected_request_returns_openai_error_body(base_url, method, path, body, headers, expected_status):
    status, content = send_request(base_url, method, path, body, headers)
    assert status == expected_status
    assert json.loads(content)["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("host", ["localhost:5", "host.docker.internal:8880"])
def test_local_name_is_accepted_as_host_with_any_port(base_url, host):
    status, _ = send_request(base_url, "POST", SPEECH_PATH, SHORT_BODY, {"Host": host})
    assert status == 200


def test_voice_list_has_key_that_open_webui_reads(client):
    voices = client.get("/audio/voices", cast_to=object)["voices"]
    assert {"id": "john", "object": "voice", "name": "john"} in voices


@pytest.mark.parametrize(("language", "expected_text"), [("English!", "language"), ("de", "does not support")])
def test_invalid_or_unsupported_language_is_rejected(client, language, expected_text):
    with pytest.raises(openai.BadRequestError, match=expected_text):
        create_speech(client, language=language)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_non_loopback_host_requires_api_key(host, monkeypatch):
    monkeypatch.delenv("TIMBREL_API_KEY", raising=False)
    with pytest.raises(Refused, match="needs a key"):
        Server(host, 0)


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [({}, 401), ({"Authorization": "Bearer wrong é"}, 401), ({"Authorization": "Bearer open sesame"}, 200)],
)
def test_api_key_is_checked(engine, headers, expected_status):
    with Server(port=0, key="open sesame").serving(engine) as base_url:
        status, _ = send_request(base_url, "GET", "/v1/models", headers=headers)
    assert status == expected_status


def test_port_in_use_is_reported(base_url):
    with pytest.raises(TimbrelError, match="Cannot listen on port"):
        Server(port=urlsplit(base_url).port)


def test_queue_is_bounded_and_batched_by_stack(client, base_url, engine, flow_adapter, monkeypatch):
    save_stack("Warm", [StackEntry(str(flow_adapter))])
    requests = [
        {"text": "Oh.", "voice": "john", "stack": ""},
        {"text": "No.", "voice": "linda", "stack": "Warm"},
        {"text": "Yes.", "voice": "linda", "stack": ""},
        {"text": "Go.", "voice": "john", "stack": "Warm"},
        {"text": "Hi.", "voice": "john", "stack": ""},
    ]
    unbatched_samples = [decode_pcm(create_speech(client, **request)) for request in requests]

    batch_sizes = []
    submitted_requests = []
    resume_event = threading.Event()
    generate_batch = engine.generate_batch
    submit_request = Dispatcher.submit_request

    def generate_batch_when_resumed(batch, monitor):
        batch_sizes.append(len(batch))
        resume_event.wait()
        return generate_batch(batch, monitor)

    def submit_and_record(dispatcher, pending_request):
        submit_request(dispatcher, pending_request)
        submitted_requests.append(pending_request)

    queue_limit = len(requests) + 1
    monkeypatch.setattr(server_app, "MAX_PENDING_REQUESTS", queue_limit)
    monkeypatch.setattr(Dispatcher, "submit_request", submit_and_record)
    monkeypatch.setattr(engine, "generate_batch", generate_batch_when_resumed)
    with ThreadPoolExecutor(queue_limit) as executor:
        executor.submit(create_speech, client, "First.")  # blocks the engine thread while the others queue
        wait_until(lambda: batch_sizes)
        futures = [executor.submit(create_speech, client, **request) for request in requests]
        wait_until(lambda: len(submitted_requests) == queue_limit)
        overflow_status, _ = send_request(base_url, "POST", SPEECH_PATH, SHORT_BODY)
        resume_event.set()

    assert overflow_status == 429
    assert sorted(batch_sizes) == [1, 2, 3]
    for future, expected in zip(futures, unbatched_samples, strict=True):
        assert np.allclose(decode_pcm(future.result()), expected, atol=1e-3)


def test_serve_command_runs_until_sigterm(start_process):
    process = start_process(sys.executable, "-m", "timbrel_app", "serve", "--port", 0, "--json", stdout=subprocess.PIPE)
    result = json.loads(process.stdout.readline())
    assert result.keys() == {"url"}
    assert result["url"].startswith("http://127.0.0.1:")

    body = json.dumps({"input": "Oh.", "response_format": "wav"})
    status, content = send_request(result["url"], "POST", SPEECH_PATH, body)
    assert status == 200
    riff_size = int.from_bytes(content[4:8], "little")
    assert riff_size == len(content) - 8

    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
