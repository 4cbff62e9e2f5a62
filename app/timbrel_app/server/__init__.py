"""The local HTTP API, which is compatible with OpenAI's speech endpoint."""

LOOPBACK_HOST = "127.0.0.1"
DEFAULT_PORT = 8765
API_KEY_ENV_VAR = "TIMBREL_API_KEY"
