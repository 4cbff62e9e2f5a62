"""Vevo2's token ids and chat template."""

from collections.abc import Sequence
from pathlib import Path

from timbrel.errors import Refused, format_truncated_list
from timbrel.text.tokenizer import TextTokenizer
from timbrel.utils.files import JsonObject

TEXT_INSTRUCTION = "User will provide you with a text. Please vocalize it with natural expression."
PROSODY_INSTRUCTION = (
    "User will provide you with a text. Please first generate a good prosodic instruction, "
    "then vocalize the text based on it."
)
SPECIAL_TOKEN_NAMES = ("im_start", "im_end", "prosody_start", "prosody_end", "content_style_start", "content_style_end")


class Vevo2Tokenizer(TextTokenizer):
    """Adds the audio tokens. They are looked up by name, since their order differs between models."""

    def __init__(
        self, content: JsonObject, path: Path, vocab_size: int, content_code_count: int, prosody_code_count: int
    ) -> None:
        super().__init__(content, path)
        special_tokens = {name: f"<|{name}|>" for name in SPECIAL_TOKEN_NAMES}
        content_tokens = [f"<|content_style_{code}|>" for code in range(content_code_count)]
        prosody_tokens = [f"<|prosody_{code}|>" for code in range(prosody_code_count)]
        required_tokens = [*special_tokens.values(), *content_tokens, *prosody_tokens]
        missing_tokens = [token for token in required_tokens if self.added_tokens.get(token, vocab_size) >= vocab_size]
        if missing_tokens:
            raise Refused(f"{path} has no id below {vocab_size} for {format_truncated_list(missing_tokens)}.")
        self.special_token_ids = {name: self.added_tokens[token] for name, token in special_tokens.items()}
        self.content_token_ids = [self.added_tokens[token] for token in content_tokens]
        self.prosody_token_ids = [self.added_tokens[token] for token in prosody_tokens]
        self._code_by_token_id = {token_id: code for code, token_id in enumerate(self.content_token_ids)}

    @property
    def stop_token_ids(self) -> list[int]:
        return [self.special_token_ids["content_style_end"], self.special_token_ids["im_end"]]

    @property
    def allowed_token_ids(self) -> list[int]:
        """The ids that may be sampled."""
        return [*self.content_token_ids, *self.stop_token_ids]

    def convert_ids_to_codes(self, token_ids: Sequence[int]) -> list[int]:
        """Return the content-style codes among `token_ids`."""
        return [self._code_by_token_id[token_id] for token_id in token_ids if token_id in self._code_by_token_id]

    def prompt(
        self, text: str, style_codes: Sequence[int] = (), prosody_codes: Sequence[int] | None = None
    ) -> list[int]:
        """Apply the chat template. `text` is the style reference's transcript, a space, and the words to speak."""
        special_ids = self.special_token_ids
        instruction = TEXT_INSTRUCTION if prosody_codes is None else PROSODY_INSTRUCTION
        system_message = f"system\n{instruction}"
        if system_message in self.added_tokens:  # a small model may have the whole message as one token
            system_ids = [self.added_tokens[system_message]]
        else:
            system_ids = self.encode(system_message)

        token_ids = []
        for message_ids in (system_ids, self.encode(f"user\n{text}")):
            token_ids += [special_ids["im_start"], *message_ids, special_ids["im_end"], *self.encode("\n")]
        token_ids += [special_ids["im_start"], *self.encode("assistant\n")]
        if prosody_codes is not None:
            prosody_ids = [self.prosody_token_ids[code] for code in prosody_codes]
            token_ids += [special_ids["prosody_start"], *prosody_ids, special_ids["prosody_end"]]
        style_ids = [self.content_token_ids[code] for code in style_codes]
        return [*token_ids, special_ids["content_style_start"], *style_ids]
