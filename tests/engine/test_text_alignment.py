"""Distribution of a transcript or of lyrics over consecutive segments of audio."""

from hypothesis import given
from hypothesis import strategies as st

from timbrel.text.alignment import split_transcript
from timbrel.text.lyrics import assign_lyrics, split_lyric_lines

TEXTS = st.lists(st.sampled_from(["a", "the", "ferry", "dawn,", "你", "bag."]), max_size=12).map(" ".join)
LYRIC_LINES = st.lists(st.text("ab ", min_size=1).filter(str.strip), min_size=1, max_size=8)


def test_transcript_is_split_at_hypothesis_boundaries():
    expected_fragments = [
        "It was a bright cold day in April,",
        "and the clocks were striking.",
        "Winston slipped through the doors.",
    ]
    hypotheses = [
        "it was a bride called day in a pro",
        "And the clocks were striking",
        "when stun slipped through the door",
    ]
    assert split_transcript(" ".join(expected_fragments), hypotheses) == expected_fragments


@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=5))
def test_split_transcript_keeps_every_word_once_and_in_order(transcript, hypotheses):
    fragments = split_transcript(transcript, hypotheses)
    assert len(fragments) == len(hypotheses)
    assert " ".join(fragments).split() == transcript.split()


@given(LYRIC_LINES, st.lists(st.floats(0.1, 9), min_size=1))
def test_assign_lyrics_keeps_every_word_once_and_in_order(lines, phrase_durations_seconds):
    fragments = assign_lyrics(split_lyric_lines("\n".join(lines)), phrase_durations_seconds)
    assert len(fragments) == len(phrase_durations_seconds)
    assert " ".join(fragments).split() == " ".join(lines).split()
