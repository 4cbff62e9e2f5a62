"""Reading the spoken words and the speakers of SRT and WebVTT files."""

from pathlib import Path

import pytest

from timbrel import Refused
from timbrel.projects.documents import read_plain_text
from timbrel.projects.parser import read_script

SAMPLE_DIRECTORY = Path(__file__).with_name("documents")
ROLLING_TEXTS = ["today we bake bread", "with only flour"]


def list_utterances(script):
    return [line.text if line.speaker == "Narrator" else (line.speaker, line.text) for line in script.lines]


@pytest.fixture
def parse_file(tmp_path):
    """A function that writes text to a file, and parses it."""

    def write_and_parse(file_name, text):
        path = tmp_path / file_name
        path.write_text(text, encoding="utf-8")
        return read_script(path)

    return write_and_parse


@pytest.fixture(params=["srt", "vtt"])
def parse_cues(request, parse_file):
    """A function that parses a file of adjacent cues with the given payloads, in each format."""
    header, separator = ("WEBVTT\n\n", ".") if request.param == "vtt" else ("", ",")

    def write_and_parse(payloads):
        cues = [
            f"{number}\n00:00:{number:02}{separator}000 --> 00:00:{number + 1:02}{separator}000\n{payload}\n"
            for number, payload in enumerate(payloads, 1)
        ]
        return parse_file(f"a.{request.param}", header + "\n".join(cues))

    return write_and_parse


@pytest.mark.parametrize(
    ("file_name", "expected_utterances"),
    [
        ("ids-notes-entities.vtt", [("Anna", "Salt & pepper, please."), ("Bob", "Here you are.")]),
        ("inline-times.vtt", ["today we bake bread"]),
        ("short-times.vtt", ["Shall we begin?"]),
        ("voice-tags.vtt", [("Anna Smith", "Did you shut the gate?"), ("Bob Jones", "I thought you did.")]),
        ("rolling.vtt", ROLLING_TEXTS),
        ("rolling.srt", ROLLING_TEXTS),
        ("zero-length-cue.srt", ["Open the window.", "It is warm in here."]),
        (
            "tags.srt",
            [
                *["Over here!", "Upper case tags too.", "Who is there?", "Get out.", "All right."],
                *["If x <y and z> 3, stop.", "It was the year 1984", "-5 degrees outside.", "The answer is 42"],
            ],
        ),
    ],
)
def test_sample_has_only_its_spoken_words(parse_file, file_name, expected_utterances):
    text = (SAMPLE_DIRECTORY / file_name).read_text(encoding="utf-8")
    assert list_utterances(parse_file(file_name, text)) == expected_utterances
    assert list_utterances(parse_file(file_name, text.replace("\n", " \n"))) == expected_utterances


@pytest.mark.parametrize(
    ("payloads", "expected_utterances"),
    [
        (["- Ready?\n- Not yet."], ["Ready?", ("Speaker 2", "Not yet.")]),
        (["– Ready? – Not yet."], ["Ready?", ("Speaker 2", "Not yet.")]),
        (["-How many?\n-5."], ["How many?", ("Speaker 2", "5.")]),
        (["It fell to\n-5 degrees."], ["It fell to -5 degrees."]),
        (["- [gasps]\n- Run!"], ["Run!"]),
        (["<v.loud Anna>Go.</v> <v Bob>No,\nnever.</v>"], [("Anna", "Go."), ("Bob", "No, never.")]),
        (["[Anna] Go.", "[Laughs] No.", "[Music] Yes.", "Fine."], [("Anna", "Go."), "No.", "Yes.", "Fine."]),
        (["ANNA (softly): Go.", "BOB: No."], [("ANNA", "Go."), ("BOB", "No.")]),
        (["Note: it rained.", "We left.", "They stayed."], ["Note: it rained.", "We left.", "They stayed."]),
        (["[a door\nslams] Go. (laughs)", "♪ La la ♪"], ["Go.", "La la"]),
        (["Tom (my brother) left.", "(Do not tell him.)"], ["Tom (my brother) left.", "(Do not tell him.)"]),
        (["a < b &amp; c --> d<br>e"], ["a < b & c --> d e"]),
        (["<ruby>東京<rt>とうきょう</rt></ruby>"], ["東京"]),
        (["No!", "No!", "No! Never!"], ["No!", "No!", "No! Never!"]),
        (["one two", "one two\nthree", "three\nthree", "three\nfour"], ["one two", "three", "three", "four"]),
        (["we", "we bake", "we bake bread"], ["we", "bake", "bread"]),
        (["42", "", "7"], ["42", "7"]),
    ],
)
def test_cues_are_converted_to_utterances(parse_cues, payloads, expected_utterances):
    assert list_utterances(parse_cues(payloads)) == expected_utterances


@pytest.mark.parametrize("timing", ["0:0:1.5 --> 0:0:3", "00:01,500-->00:03,000 X1:40", "00:00:01:500 -> 00:00:03:000"])
@pytest.mark.parametrize("file_name", ["a.srt", "a.vtt"])
def test_nonstandard_timing_line_is_parsed(parse_file, file_name, timing):
    [line] = parse_file(file_name, f"1\n{timing}\nGo.").lines
    assert (line.start, line.end, line.text) == (1.5, 3, "Go.")


def test_srt_cue_numbers_are_optional(parse_file):
    text = "00:00:01,000 --> 00:00:02,000\nGo.\n\n00:00:03,000 --> 00:00:04,000\n42\n00:00:05,000 --> 00:00:06,000\nNo."
    assert list_utterances(parse_file("a.srt", text)) == ["Go.", "42", "No."]


def test_zero_length_cue_is_reported():
    warnings = read_script(SAMPLE_DIRECTORY / "zero-length-cue.srt").warnings
    assert warnings == ["The subtitle at 2 s has no duration, and is skipped: “Yes.”"]


def test_malformed_webvtt_cue_is_reported_with_its_line(parse_file):
    script = parse_file("a.vtt", "WEBVTT\n\n00:01.000 --> 00:0x.000\nStop.\n\n00:03.000 --> 00:04.000\nGo.")
    assert list_utterances(script) == ["Go."]
    assert script.warnings == ["The text at line 3 has no valid times, and is skipped."]


def test_srt_cue_without_times_is_rejected_with_its_line(parse_file):
    with pytest.raises(Refused, match="line 6 is invalid"):
        parse_file("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nGo.\n\n2\nStop.")


def test_plain_text_of_subtitles_has_no_timestamps():
    assert read_plain_text(SAMPLE_DIRECTORY / "rolling.srt").splitlines() == ROLLING_TEXTS
    assert "1984\n\n-5 degrees" in read_plain_text(SAMPLE_DIRECTORY / "tags.srt")
