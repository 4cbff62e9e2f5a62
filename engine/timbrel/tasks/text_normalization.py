"""Returns the spoken form of a text without loading a model's weights."""

from timbrel.library.catalog.text_specs import TEXT_SPECS, read_text_spec
from timbrel.library.models import resolve_model_path
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.segmentation import split_and_normalize
from timbrel.types.capabilities import TextSpec, require_language
from timbrel.types.request import DEFAULT_MODEL, Request
from timbrel.utils.paths import PathLike


def normalize_text(text: str, language: str | None = None, model: PathLike = DEFAULT_MODEL) -> str:
    """Return the words that `model` will speak for `text`, on one line.

    `language` is an ISO 639-1 code, or None to detect it. Raises `Refused` for any text that synthesis would refuse.
    """
    return " ".join(normalize_sentences(text, language, model))


def normalize_sentences(text: str, language: str | None = None, model: PathLike = DEFAULT_MODEL) -> list[str]:
    """Return the result of `normalize_text` as one string per sentence."""
    request = Request(text, language=language)
    spec = _get_text_spec(model)
    require_language(request.language, spec.languages)
    segments = split_and_normalize(text, CharacterFilter(spec.encode), spec.is_english_only, language=language)
    return [segment.text for segment in segments]


def _get_text_spec(model: PathLike) -> TextSpec:
    if isinstance(model, str) and model in TEXT_SPECS:
        return TEXT_SPECS[model]
    path = resolve_model_path(model)
    if spec := read_text_spec(path):
        return spec
    # Only its family can read a repackaged model, such as a GGUF file, and the registry imports torch.
    from timbrel.models.registry import read_manifest

    return read_manifest(path).text_spec
