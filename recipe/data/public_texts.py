"""Build a directory for --text from NLTK's data: books, speeches, WordNet glosses, rare words and numbers."""

import argparse
import random
import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

GUTENBERG_AUTHORS = ("austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth", "melville")
# Captures a synset's first word, its definition, and the rest of its gloss, which quotes example sentences.
WORDNET_ENTRY_PATTERN = re.compile(r"^\d+ \w+ \w \w+ ([\w-]+).*? \| ([^;\n]+)(.*)", re.MULTILINE)
CMUDICT_WORD_PATTERN = re.compile(r"^([A-Z]{3,}) 1", re.MULTILINE)
DEFINITION_PROBABILITY = 0.6
NUMBER_SENTENCE_COUNT = 10_000
SINGLE_WORD_COUNT = 4_000
WORDS_PER_INSERTION = 4
LINES_PER_FILE = 10_000


def copy_prose(corpora_directory: Path, output_directory: Path) -> None:
    """Copy the books and speeches as UTF-8, without emphasis marks and double hyphens."""
    book_paths = [path for path in corpora_directory.glob("gutenberg/*.txt") if path.name.startswith(GUTENBERG_AUTHORS)]
    for path in (*book_paths, *corpora_directory.glob("state_union/*.txt")):
        text = path.read_text("latin-1").replace("_", "").replace("--", ", ")
        (output_directory / path.name).write_text(text, "utf-8")


def iter_glosses(wordnet_directory: Path, rng: random.Random) -> Iterator[str]:
    """Yield all of WordNet's example sentences, and a random subset of its definitions."""
    for path in sorted(wordnet_directory.glob("data.*")):
        for lemma, definition, examples in WORDNET_ENTRY_PATTERN.findall(path.read_text("utf-8")):
            yield from re.findall(r'"([^"]+)"', examples)
            word = lemma.replace("_", " ")
            if word.islower() and rng.random() < DEFINITION_PROBABILITY:
                yield word + rng.choice([": ", ", ", " is ", " means "]) + definition.strip()


def insert_into_carriers(carrier_sentences: list[str], insertions: list[str], rng: random.Random) -> Iterator[str]:
    """Yield one random carrier sentence per insertion, with the insertion at a random word boundary."""
    for insertion in insertions:
        words = rng.choice(carrier_sentences).split()
        words.insert(rng.randint(0, len(words)), insertion)
        yield " ".join(words)


def sample_nonstandard_word(rng: random.Random) -> str:
    """Return a number, price, percentage, ordinal, year, time or initialism, for the text normalizer to expand."""
    number = int(10 ** rng.uniform(0, 7))
    small_number = rng.randint(4, 20)
    initialism = "".join(rng.choices("BCDFGHJKLMNPQRSTVWXZ", k=rng.randint(2, 4)))
    clock_time = f"{rng.randint(1, 12)}:{rng.randrange(60):02} {rng.choice(['am', 'pm'])}"
    quantities = [f"{number:,}", f"${number:,}", f"{number % 100}%", f"{small_number}.{number % 99}"]
    ordinal = f"{small_number}th"
    year = f"in {1850 + number % 190}"
    return rng.choice([*quantities, ordinal, year, initialism, initialism, clock_time])


def generate_lines(corpora_directory: Path, rng: random.Random) -> list[str]:
    """Return the glosses, sentences with inserted numbers and dictionary words, and single words."""
    lines = list(iter_glosses(corpora_directory / "wordnet", rng))
    carrier_sentences = [line for line in lines if 15 < len(line) < 50]
    cmudict = (corpora_directory / "cmudict/cmudict").read_text("utf-8")
    dictionary_words = sorted(set(CMUDICT_WORD_PATTERN.findall(cmudict)))
    shuffled_words = [word.lower() for word in rng.sample(dictionary_words, len(dictionary_words))]

    nonstandard_words = [sample_nonstandard_word(rng) for _ in range(NUMBER_SENTENCE_COUNT)]
    lines += insert_into_carriers(carrier_sentences, nonstandard_words, rng)
    word_groups = [" ".join(words) for words in batched(shuffled_words, WORDS_PER_INSERTION)]
    lines += insert_into_carriers(carrier_sentences, word_groups, rng)
    carrier_words = {word for word in " ".join(carrier_sentences).split() if word.isalpha()}
    lines += rng.sample(sorted(carrier_words), SINGLE_WORD_COUNT)
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipe.data.public_texts", description=__doc__)
    parser.add_argument("corpora_directory", type=Path, help="nltk_data/corpora, unpacked")
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True)
    copy_prose(arguments.corpora_directory, arguments.output_directory)
    lines = generate_lines(arguments.corpora_directory, random.Random(0))
    for first_line in range(0, len(lines), LINES_PER_FILE):
        text = "\n\n".join(lines[first_line : first_line + LINES_PER_FILE])
        (arguments.output_directory / f"words-{first_line}.txt").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
