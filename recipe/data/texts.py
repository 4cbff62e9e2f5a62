"""Training sentences, normalized as the engine normalizes its input, and the cache of their phonemes."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from recipe.data.teachers import TeacherClient
from timbrel.errors import Refused
from timbrel.projects.documents import read_blocks
from timbrel.tasks.token_generation import MAX_SEGMENT_CHARS
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.segmentation import ensure_final_punctuation, split_and_normalize, split_segment
from timbrel.training.discovery import list_files
from timbrel.utils.files import write_atomically

TEXT_SUFFIXES = (".txt", ".md", ".epub")
TEST_SENTENCES_PATH = Path(__file__).parents[2] / "benchmarks/sentences.txt"


def load_training_texts(directory: Path, character_filter: CharacterFilter) -> list[str]:
    """Return the unique sentences under `directory` in a fixed pseudorandom order, without the test sentences."""
    test_sentences = set(TEST_SENTENCES_PATH.read_text("utf-8").splitlines())
    texts = set(_iter_sentences(directory, character_filter)) - test_sentences
    if not texts:
        raise Refused(f"{directory} contains no English text ({', '.join(TEXT_SUFFIXES)}).")
    return sorted(texts, key=lambda text: (zlib.crc32(text.encode()), text))


def update_phoneme_cache(texts: Iterable[str], client: TeacherClient, cache_path: Path) -> None:
    """Phonemize the `texts` that the JSON file at `cache_path` lacks, and add them to it."""
    phonemes_by_text = read_phoneme_cache(cache_path) if cache_path.exists() else {}
    phonemes_by_text |= {text: client.phonemize_text(text) for text in texts if text not in phonemes_by_text}
    with write_atomically(cache_path) as temporary_path:
        temporary_path.write_text(json.dumps(phonemes_by_text, ensure_ascii=False), "utf-8")


def read_phoneme_cache(cache_path: Path) -> dict[str, str]:
    phonemes_by_text: dict[str, str] = json.loads(cache_path.read_bytes())
    return phonemes_by_text


def _iter_sentences(directory: Path, character_filter: CharacterFilter) -> Iterator[str]:
    for path in list_files(directory):
        if path.suffix.lower() not in TEXT_SUFFIXES:
            continue
        for block in read_blocks(path):
            with suppress(Refused):  # the block has no words, or is not English
                for sentence in split_and_normalize(block.text, character_filter, english_only=True):
                    for segment in split_segment(sentence, MAX_SEGMENT_CHARS - 1):
                        yield ensure_final_punctuation(segment.text)
