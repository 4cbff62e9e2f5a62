"""Builds the token ids of a segment's prompt."""

from timbrel.models.inputs import SegmentPrompt, StylePrompt
from timbrel.models.vevo2.tokenizer import Vevo2Tokenizer


def build_prompt_ids(vocabulary: Vevo2Tokenizer, prompt: SegmentPrompt) -> list[int]:
    """Return a prompt in which the segment's text, melody and codes each continue those of the style reference."""
    style = prompt.style
    prosody_codes = None if prompt.melody is None else [*style.melody, *prompt.melody]
    return vocabulary.prompt(f"{style.transcript} {prompt.text}", style.codes, prosody_codes)


def count_prefix_tokens(vocabulary: Vevo2Tokenizer, style: StylePrompt, has_melody: bool) -> int:
    """Return the length of the prefix that all prompts with this style share, whatever their text."""
    melody = () if has_melody else None
    first_ids = build_prompt_ids(vocabulary, SegmentPrompt("a", style, melody))
    second_ids = build_prompt_ids(vocabulary, SegmentPrompt("I", style, melody))
    pairs = enumerate(zip(first_ids, second_ids, strict=False))
    return next((index for index, (first, second) in pairs if first != second), 0)
