"""The ASGI application and its routes."""

import asyncio
import base64
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from timbrel.errors import Refused, TimbrelError
from timbrel.library.stacks import list_saved_stacks
from timbrel.library.voices import list_voice_names
from timbrel.take import Take
from timbrel_app.server.dispatch import Dispatcher, PendingRequest
from timbrel_app.server.encoding import MEDIA_TYPES, AudioStreamEncoder
from timbrel_app.server.errors import ApiError
from timbrel_app.server.protocol import SpeechBody, build_batch_request, parse_body

MAX_BODY_BYTES = 128 * 2**10
MAX_PENDING_REQUESTS = 64
MAX_QUOTED_PATH_CHARS = 200
BODY_TIMEOUT_SECONDS = 10
SEND_TIMEOUT_SECONDS = 120  # for a client that neither reads nor disconnects

logger = logging.getLogger(__name__)


def build_app(dispatcher: Dispatcher) -> Starlette:
    routes = [
        Route("/v1/audio/speech", SpeechEndpoint(dispatcher), methods=["POST"]),
        Route("/v1/audio/voices", _list_voices),
        Route("/v1/audio/stacks", _list_stacks),
        Route("/v1/models", _list_models),
    ]
    exception_handlers = dict.fromkeys((ApiError, HTTPException, Exception), _handle_error)
    return Starlette(routes=routes, exception_handlers=exception_handlers)


def _list_voices(request: Request) -> Response:
    voices = _describe_objects("voice", list_voice_names())
    return JSONResponse({"object": "list", "data": voices, "voices": voices})  # Open WebUI reads "voices"


def _list_stacks(request: Request) -> Response:
    stacks = _describe_objects("stack", [stack.name for stack in list_saved_stacks()])
    return JSONResponse({"object": "list", "data": stacks})


def _list_models(request: Request) -> Response:
    model = {"id": "timbrel", "object": "model", "created": 0, "owned_by": "timbrel"}
    return JSONResponse({"object": "list", "data": [model]})


def _describe_objects(object_type: str, names: Iterable[str]) -> list[dict[str, str]]:
    return [{"id": name, "object": object_type, "name": name} for name in names]


def _handle_error(request: Request, error: Exception) -> Response:
    """Convert any exception to an error response. The message of an unexpected one is not sent to the client."""
    if isinstance(error, ApiError):
        return error.to_response()
    if isinstance(error, HTTPException):
        path = request.scope["path"][:MAX_QUOTED_PATH_CHARS]
        return ApiError(error.status_code, f"{error.detail}: {request.method} {path}").to_response()
    return ApiError(500, "Internal server error.").to_response()


class SpeechEndpoint:
    """Streams the audio of a speech request, and cancels the request if its client disconnects."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pending_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._pending_count >= MAX_PENDING_REQUESTS:
            raise ApiError(429, f"{MAX_PENDING_REQUESTS} requests are already pending.", code="rate_limit_exceeded")
        self._pending_count += 1
        try:
            with contextlib.suppress(ClientDisconnect):
                body = parse_body(await _read_body(Request(scope, receive)))
                await self._respond_until_disconnect(body, receive, send)
        finally:
            self._pending_count -= 1

    async def _respond_until_disconnect(self, body: SpeechBody, receive: Receive, send: Send) -> None:
        response_task = asyncio.ensure_future(self._stream_response(body, send))
        disconnect_task = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        disconnect_task.add_done_callback(lambda _: response_task.cancel())
        try:
            await asyncio.wait([response_task])
        finally:
            disconnect_task.cancel()
        if not response_task.cancelled():
            response_task.result()

    async def _stream_response(self, body: SpeechBody, send: Send) -> None:
        """Send the audio. The headers wait for the first chunk, so that a rejected request gets its error status."""
        response_format = body.response_format or "mp3"
        is_sse = body.stream_format == "sse"
        media_type = "text/event-stream" if is_sse else MEDIA_TYPES[response_format]
        has_sent_headers = False
        try:
            async with contextlib.aclosing(self._generate_chunks(body)) as chunks:
                with contextlib.closing(AudioStreamEncoder(response_format)) as encoder:
                    async for chunk in chunks:
                        if not has_sent_headers:
                            await _send_headers(send, media_type, chunk.seed)
                            has_sent_headers = True
                        for warning in chunk.warnings:
                            logger.warning("%s", warning)
                        if audio := await run_in_threadpool(encoder.encode, chunk):
                            await _send_body(send, _encode_delta_event(audio) if is_sse else audio)
        except ApiError as error:
            if not has_sent_headers:
                raise
            logger.warning("%s", error)
            if is_sse:
                await _send_body(send, _encode_event({"type": "error", **error.body}), is_last=True)
            return  # an unterminated audio response drops the connection, so the client sees that it is truncated
        except TimeoutError:
            return
        await _send_body(send, _encode_done_event(len(body.input)) if is_sse else b"", is_last=True)

    async def _generate_chunks(self, body: SpeechBody) -> AsyncGenerator[Take]:
        """Submit the request and yield its chunks. Closing the generator cancels the request."""
        loop = asyncio.get_running_loop()
        results = asyncio.Queue[Take | TimbrelError]()

        def enqueue_result(result: Take | TimbrelError) -> None:
            with contextlib.suppress(RuntimeError):  # the server's event loop has closed
                loop.call_soon_threadsafe(results.put_nowait, result)

        batch_request = await run_in_threadpool(build_batch_request, body)
        pending_request = PendingRequest(batch_request, enqueue_result)
        self._dispatcher.submit_request(pending_request)
        try:
            while True:
                result = await results.get()
                if isinstance(result, TimbrelError):
                    raise ApiError(400 if isinstance(result, Refused) else 500, str(result))
                yield result
                if result.last:
                    return
        finally:
            self._dispatcher.cancel_request(pending_request)


async def _read_body(request: Request) -> bytes:
    """Read the request body, enforcing MAX_BODY_BYTES and BODY_TIMEOUT_SECONDS."""
    size_error = ApiError(413, f"The request body exceeds {MAX_BODY_BYTES // 2**10} KB.", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for fragment in request.stream():
                content += fragment
                if len(content) > MAX_BODY_BYTES:
                    raise size_error
    except TimeoutError as error:
        raise ApiError(408, f"The request body did not arrive within {BODY_TIMEOUT_SECONDS} s.") from error
    return bytes(content)


async def _send_headers(send: Send, media_type: str, seed: int) -> None:
    headers = [(b"content-type", media_type.encode()), (b"x-timbrel-seed", b"%d" % seed)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_body(send: Send, content: bytes, *, is_last: bool = False) -> None:
    async with asyncio.timeout(SEND_TIMEOUT_SECONDS):
        await send({"type": "http.response.body", "body": content, "more_body": not is_last})


def _encode_delta_event(audio: bytes) -> bytes:
    return _encode_event({"type": "speech.audio.delta", "audio": base64.b64encode(audio).decode()})


def _encode_done_event(input_char_count: int) -> bytes:
    usage = {"input_tokens": input_char_count, "output_tokens": 0, "total_tokens": input_char_count}
    return _encode_event({"type": "speech.audio.done", "usage": usage})


def _encode_event(payload: Mapping[str, object]) -> bytes:
    """Encode `payload` as one server-sent event."""
    return f"data: {json.dumps(payload)}\n\n".encode()
