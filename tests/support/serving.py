"""A loopback HTTP file server with range requests, which can truncate or corrupt its responses."""

import threading
from collections import Counter
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHUTDOWN_POLL_SECONDS = 0.01


class FileServer(ThreadingHTTPServer):
    """Serves what a subclass resolves, on a thread that the constructor starts."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # By resource name: how many of the next responses to truncate or to corrupt.
        self.truncation_counts = Counter()
        self.corruption_counts = Counter()
        self.error_statuses = []  # of the next responses, whatever they ask for
        # For each GET request: (resource name, start offset), and its headers.
        self.requests = []
        self.request_headers = []
        threading.Thread(target=self.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True).start()

    def resolve_resource(self, path):
        """Return the resource name, the content and any extra headers for `path`. Empty content gives a 404."""
        raise NotImplementedError

    def handle_error(self, *_):
        """Ignore errors, because a client may disconnect at any time."""


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._start_response()

    def do_GET(self):
        name, start_offset, body = self._start_response()
        self.server.requests.append((name, start_offset))
        self.server.request_headers.append(self.headers)
        if self.server.corruption_counts[name]:
            self.server.corruption_counts[name] -= 1
            body = body[:-1] + bytes([body[-1] ^ 1])
        if self.server.truncation_counts[name]:
            self.server.truncation_counts[name] -= 1
            body = body[: len(body) // 2]
        self.wfile.write(body)

    def log_message(self, *_):
        pass

    def _start_response(self):
        """Send the status and headers. Returns the resource name, the range's start offset and the body."""
        name, content, headers = self.server.resolve_resource(self.path)
        if self.server.error_statuses:
            self.send_response(self.server.error_statuses.pop(0))
            self.send_header("Content-Length", "0")
            self.end_headers()
            return name, 0, b""
        byte_range = self.headers.get("Range", "bytes=0-").removeprefix("bytes=")
        start_offset = int(byte_range.partition("-")[0])
        headers["Content-Length"] = len(content) - start_offset
        status = HTTPStatus.OK
        if start_offset:
            status = HTTPStatus.PARTIAL_CONTENT
            headers["Content-Range"] = f"bytes {start_offset}-{len(content) - 1}/{len(content)}"
        self.send_response(status if content else HTTPStatus.NOT_FOUND)
        for header, value in headers.items():
            self.send_header(header, str(value))
        self.end_headers()
        return name, start_offset, content[start_offset:]
