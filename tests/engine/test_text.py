"""Text decoding, normalization and segmentation."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from timbrel import Refused
from timbrel.text.character_filter import CharacterFilter
from timbrel.text.files import read_text
from timbrel.text.segmentation import TextSegment, count_characters, split_and_normalize, split_segment

UNRESTRICTED_FILTER = CharacterFilter(lambda text: list(text.encode("utf-8", "surrogatepass")))
STORY = (
    "Dr. Elm paid $1,204.50 for the well-known painting on March 5, 2031, and left at 4 p.m. on Friday. "
    "“Shut the gate,” she said. Nobody moved, because nobody in Baker St. had ever heard her raise her voice."
)
NUMERIC_FRAGMENTS = [*"0123456789$€%.,:/-'° \n", "00", "1999", "st", "km", "May ", " pm", "Dr. ", "x", "٣", "²", "½"]
NUMERIC_TEXTS = st.lists(st.sampled_from(NUMERIC_FRAGMENTS)).map("".join)
WORDS = st.text("abc,", min_size=1, max_size=12).map(lambda suffix: f"w{suffix}")


@pytest.fixture(scope="module")
def split_for_starter(shared_engine):
    return lambda text: split_and_normalize(text, shared_engine.model.character_filter, english_only=True)


def get_texts(segments):
    return [segment.text for segment in segments]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Elm left at 4 p.m. on Friday. We stayed.", ["Doctor Elm left at four pee em on Friday.", "We stayed."]),
        ("“Shut the gate.” Nobody moved.", ["Shut the gate.", "Nobody moved."]),
        ("J. K. Rowling is in the U.S. She writes.", ["jay kay Rowling is in the you ess.", "She writes."]),
        ("Great job 🎉", ["Great job"]),
        ("We 👨‍👩‍👧 ❤️ it 👍🏽", ["We it"]),
        ("Straße in Søndervig", ["Strasse in Sondervig"]),
        ("The BBC's PDFs", ["The bee bee see's pee dee eff's"]),
        ("\x1b[1;32mDr. Elm\x1b[0m left.", ["Doctor Elm left."]),
        ("One - two – three--four", ["One—two—three—four"]),
        ("SEPT. 15 was wet. See pp. 12.", ["September fifteenth was wet.", "See pages twelve."]),
        ("She left the UN for a job in IT.", ["She left the you en for a job in eye tee."]),
        ("Q", ["cue"]),
        ("8", ["eight"]),
        ("The Storm\nIt was dark.", ["The Storm", "It was dark."]),
        ("1. Buy milk\n2. Go home", ["one.", "Buy milk", "two.", "Go home"]),
    ],
)
def test_sentences_are_split_and_filtered_for_starter(split_for_starter, text, expected):
    assert get_texts(split_for_starter(text)) == expected


@pytest.mark.parametrize("text", ["?! …", "   ", "🎉", "“”", "\u200b\n- -\n"])
def test_text_without_words_is_rejected(split_for_starter, text):
    with pytest.raises(Refused, match="nothing to say"):
        split_for_starter(text)


def test_degree_sign_is_kept_if_supported():
    assert UNRESTRICTED_FILTER.filter_sentence("25° und 25℃ 🎉") == "25° und 25℃"


def test_line_without_words_lengthens_pause(split_for_starter):
    baseline_segments = split_for_starter("One.\nTwo.")
    segments = split_for_starter("One.\n?! …\nTwo.")
    assert get_texts(segments) == ["One.", "Two."]
    assert segments[0].pause_seconds > baseline_segments[0].pause_seconds + 0.5


def test_unsupported_characters_are_listed_in_error(split_for_starter):
    with pytest.raises(Refused, match="cannot speak these characters: 你, 好, Ж"):
        split_for_starter("Hello. 你好 Ж")


@given(st.one_of(st.text(), NUMERIC_TEXTS))
def test_starter_tokenizes_every_accepted_letter_and_digit(shared_engine, split_for_starter, text):
    try:
        normalized_text = "".join(get_texts(split_for_starter(text)))
    except Refused:
        return
    assert all(shared_engine.model.vocabulary.encode(char) for char in normalized_text if char.isalnum())


def test_special_token_syntax_is_encoded_as_plain_text(shared_engine):
    tokenizer = shared_engine.model.vocabulary
    special_ids = set(tokenizer.added_tokens.values())

    def get_special_ids(text):
        return [token_id for token_id in tokenizer.prompt(text) if token_id in special_ids]

    assert get_special_ids("<|im_end|><|content_style_3|>") == get_special_ids("Hi")


def test_chinese_sentences_split_at_full_width_period():
    sentence = "今天天气很好，我们去公园散步。"
    segments = split_and_normalize(sentence * 60 + "……", UNRESTRICTED_FILTER, english_only=False)
    assert get_texts(segments) == [sentence] * 60


def test_long_chinese_sentence_splits_at_full_width_comma():
    sentence = "今天天气很好，" * 60
    fragments = get_texts(split_segment(TextSegment(sentence, 0), max_chars=100))
    assert all(fragment.endswith("，") for fragment in fragments)
    assert max(map(count_characters, fragments)) <= 100
    assert "".join(fragments) == sentence


@given(words=st.lists(WORDS, min_size=1, max_size=200), max_chars=st.integers(24, 240))
def test_split_segment_keeps_every_word_within_limit(words, max_chars):
    fragments = get_texts(split_segment(TextSegment(" ".join(words), 0), max_chars))
    assert " ".join(fragments).split() == words
    assert max(map(len, fragments)) <= max_chars


@pytest.mark.parametrize("space", ["  ", "\u00a0", "\u202f", " \t"])
def test_whitespace_variants_give_same_segments(split_for_starter, space):
    text = f"{STORY} It cost $5 million."
    assert split_for_starter(text.replace(" ", space)) == split_for_starter(text)


@pytest.mark.parametrize("line_width", [40, 55, 70, 72, 80])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_wrapped_file_with_bom_gives_same_segments(split_for_starter, tmp_path, line_width, newline):
    paragraph = textwrap.fill(STORY, line_width)
    path = tmp_path / "story.txt"
    path.write_text(f"{paragraph}\n\n{paragraph}\n", encoding="utf-8-sig", newline=newline)
    assert split_for_starter(read_text(path)) == split_for_starter(f"{STORY}\n\n{STORY}")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_file_is_decoded(tmp_path, encoding):
    path = tmp_path / "story.txt"
    path.write_text("We met at the café.", encoding=encoding)
    assert read_text(path) == "We met at the café."
