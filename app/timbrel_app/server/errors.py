"""Error responses in the format of OpenAI's API."""

from http import HTTPStatus

from starlette.responses import JSONResponse

HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.CONTENT_TOO_LARGE: {"Connection": "close"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "2"},
}


class ApiError(Exception):
    """An error with its HTTP `status`, the body field `param` that caused it, and a machine-readable `code`."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def error_type(self) -> str:
        if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return "server_error"
        if self.status == HTTPStatus.TOO_MANY_REQUESTS:
            return "rate_limit_error"
        return "invalid_request_error"

    @property
    def body(self) -> dict[str, object]:
        message = str(self).encode(errors="replace").decode()  # quoted input may contain lone surrogates
        return {"error": {"message": message, "type": self.error_type, "param": self.param, "code": self.code}}

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, HEADERS_BY_STATUS.get(self.status))
