"""The languages and alphabet of a model, read from its published layout without torch."""

from dataclasses import dataclass
from pathlib import Path

from timbrel.library.catalog import vevo2
from timbrel.text.tokenizer import TextTokenizer
from timbrel.types.capabilities import TextSpec
from timbrel.utils.files import read_json
from timbrel.utils.validation import parse_record

# By model name, for the models whose tokenizer encodes any bytes. They need not be downloaded.
TEXT_SPECS = {"vevo2": TextSpec(vevo2.LANGUAGES, lambda text: list(text.encode(errors="surrogatepass")))}


@dataclass(frozen=True)
class _LanguageConfig:
    languages: tuple[str, ...] = vevo2.LANGUAGES


def read_text_spec(directory: Path) -> TextSpec | None:
    """Return the text spec of the model in `directory`, or None if that is not a published layout."""
    tokenizer_path = directory / vevo2.TOKENIZER_NAME
    if not tokenizer_path.is_file():
        return None
    config_path = directory / vevo2.TIMBREL_CONFIG_NAME
    config = parse_record(_LanguageConfig, read_json(config_path) if config_path.is_file() else {}, config_path)
    return TextSpec(config.languages, TextTokenizer(read_json(tokenizer_path), tokenizer_path).encode)
