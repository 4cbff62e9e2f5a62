"""A text tokenizer whose output never contains special tokens."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from timbrel.errors import Refused
from timbrel.utils.files import JsonObject


class TextTokenizer:
    """Wraps a tokenizer.json with its added tokens removed, so that no text encodes to one. `path` is for errors."""

    def __init__(self, content: JsonObject, path: Path) -> None:
        try:
            self.added_tokens: dict[str, int] = {token["content"]: token["id"] for token in content["added_tokens"]}
            text_only_config: JsonObject = content | {"added_tokens": [], "post_processor": None}
            tokenizer: Any = Tokenizer.from_str(json.dumps(text_only_config))
            # tokenizers 1.0 must be compiled. The benchmark's baseline runs with transformers, which needs 0.x.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # tokenizers 0.x raises plain `Exception`
            raise Refused(f"{path} is not a usable tokenizer ({error}).") from error

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids))
