"""Parsing text, Markdown, EPUB and subtitle files into scripts."""

import textwrap
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from timbrel import Refused
from timbrel.projects.documents import parse_plain_text, read_plain_text
from timbrel.projects.parser import parse_script, read_script
from timbrel.projects.subtitles import Cue, read_cues, split_cue, write_cues
from timbrel.text.segmentation import split_unnormalized_sentences

SENTENCES = [
    "Dr. Elm left the old house at 4 p.m. on Friday.",
    "“Shut the gate behind you.”",
    "Nobody moved for a long time after that.",
]
PROSE = " ".join(SENTENCES)
SCENE = (
    "Anna: Did you shut the gate?\n"
    "Bob (quietly): I thought you did.\n"
    "ANNA: Then run after the goats before they reach the road at the foot of the hill!"
)
SRT = (
    "1\n00:00:01,000 --> 00:00:03,500\nHello there,\n<i>my friend.</i>\n\n"
    "2\n00:00:04,000 --> 00:00:05,000\n[door slams]\n\n"
    "3\n00:01:00,250 --> 00:01:02,000\n- 42\n"
)
MARKDOWN = """---
title: x
---
# Book

## One

A *very* [long](http://x.org) ![cat](c.png)`road`. <!-- no -->

- First
- Second

Two
---

| a | b |
|-|-|
| c | d |"""
EPUB_ENTRIES = {
    "META-INF/container.xml": (
        '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
        '<rootfiles><rootfile full-path="OPS/a.opf"/></rootfiles></container>'
    ),
    "OPS/a.opf": (
        '<package xmlns="http://www.idpf.org/2007/opf"><manifest>'
        '<item id="nav" href="nav.xhtml" media-type="application/xhtml+xml" properties="nav"/>'
        '<item id="b" href="../b.xhtml" media-type="application/xhtml+xml"/>'
        '<item id="a" href="text/first%20page.xhtml" media-type="application/xhtml+xml"/>'
        '</manifest><spine><itemref idref="nav"/><itemref idref="a"/><itemref idref="b"/></spine></package>'
    ),
    "OPS/nav.xhtml": "<p>Contents</p>",
    "OPS/text/first page.xhtml": (
        '<?xml version="1.0"?><html><head><title/><style>p {}</style></head><body>'
        "<h2><span>I</span><br/>The Gate</h2>"
        '<p><span>I</span>t was\n shut&#160;fast &amp; barred.<a epub:type="noteref">1</a>'
        '<span epub:type="pagebreak"/></p>'
        '<aside epub:type="footnote"><p>A note.</p></aside></body></html>'
    ),
    "b.xhtml": "<h2>The Road</h2><p>It was long.</p><hr/><p>We walked.</p>",
}
TEXT_DOCUMENTS = [
    pytest.param("a.txt", PROSE, id="prose"),
    pytest.param("a.txt", SCENE, id="scene"),
    pytest.param("a.md", SCENE, id="markdown"),
]
ALL_DOCUMENTS = [*TEXT_DOCUMENTS, pytest.param("a.srt", SRT, id="subtitles")]

sentence_pool = st.sampled_from([*SENTENCES, "Oh.", "It cost $4.50, e.g. Friday's.", "Why?", "J. R. Hart"])
paragraph_texts = st.lists(sentence_pool, min_size=1, max_size=9).map(" ".join)


@pytest.fixture
def parse_file(tmp_path):
    """A function that writes text or bytes to a file, and parses it."""

    def write_and_parse(file_name, content):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_script(path)

    return write_and_parse


@pytest.fixture
def write_epub(tmp_path):
    """A function that writes EPUB_ENTRIES with any replacements, and returns the path."""

    def write_entries(replacements=None):
        path = tmp_path / "book.epub"
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in (EPUB_ENTRIES | (replacements or {})).items():
                archive.writestr(name, content)
        return path

    return write_entries


def test_prose_is_split_into_sentences_and_chapters(parse_file):
    paragraphs = ["CHAPTER I\nNote: this is prose, with no speaker.", PROSE, "* * *", "Chapter Two: The Road"]
    lines = parse_file("a.txt", "\n\n".join([*paragraphs, "It was long."])).lines
    assert [line.text for line in lines[2:5]] == SENTENCES
    assert {line.speaker for line in lines} == {"Narrator"}
    assert [line.chapter for line in lines] == ["CHAPTER I", None, None, None, None, "Chapter Two: The Road", None]
    assert [line.pause for line in lines] == [0.9, 0.55, 0.2, 0.2, 2.1, 0.9, 0.55]


def test_prose_without_blank_lines_is_not_dialogue(parse_file):
    text = "Note: one.\nIt rained.\nIt cost 10\xa0000.\nChapter 2\nHint: two.\nWe left.\nThey stayed."
    lines = parse_file("a.txt", text).lines
    assert {line.speaker for line in lines} == {"Narrator"}
    assert [line.chapter for line in lines] == [None, None, "Chapter 2", None]
    assert "10000" in lines[1].text


def test_terminal_escapes_are_removed_before_markdown_is_parsed(parse_file):
    assert parse_file("a.md", "\x1b[32m#\xa0One\x1b[0m\n\nGo.") == parse_file("a.md", "# One\n\nGo.")


def test_speaker_labels_take_their_first_spelling(parse_file):
    lines = parse_file("a.txt", f"[cast bob: voice john]\n{SCENE}\n\nIt rained.\n\n[Cole] At 6:15 [sic].").lines
    assert [line.speaker for line in lines] == ["Anna", "bob", "Anna", "Narrator", "Cole"]


def test_pause_and_speed_directives_apply_to_adjacent_lines(parse_file):
    text = f"{SCENE}\n\nIt rained. [pause 500ms] [pause 1,5 s]\n\n[speed 0.8]\n[Cole] At 6:15 [sic]."
    values = [(line.text, line.pause, line.speed) for line in parse_file("a.txt", text).lines[3:]]
    assert values == [("It rained.", 2, 1), ("At 6:15 [sic].", 0.35, 0.8)]


def test_cast_and_pronounce_directives_are_collected(parse_file):
    directives = "[cast bob: voice john, stack deeper, speed 110%]\n[Pronounce Siobhan = shiv awn]\n"
    script = parse_file("a.txt", directives + SCENE)
    assert script.cast == {"bob": {"voice": "john", "stack": "deeper", "speed": "1.1"}}
    assert script.pronunciations == {"Siobhan": "shiv awn"}


@pytest.mark.parametrize(("file_name", "text"), ALL_DOCUMENTS)
def test_byte_order_mark_line_endings_and_padding_are_ignored(parse_file, file_name, text):
    variants = [
        f"\ufeff{text}",
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.replace("\n", " \t\n"),
        f"\n\n{text}\n\n\n",
    ]
    expected_script = parse_file(file_name, text)
    for variant in variants:
        assert parse_file(file_name, variant) == expected_script


@pytest.mark.parametrize(("file_name", "text"), TEXT_DOCUMENTS)
def test_hard_wrapping_and_no_break_spaces_are_ignored(parse_file, file_name, text):
    wrapped_text = "\n".join(textwrap.fill(line, 70) for line in text.splitlines())
    expected_script = parse_file(file_name, text)
    assert parse_file(file_name, wrapped_text) == expected_script
    assert parse_file(file_name, text.replace(" ", "\xa0")) == expected_script


@pytest.mark.parametrize(("file_name", "text"), ALL_DOCUMENTS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_encoding_does_not_change_the_script(parse_file, file_name, text, encoding):
    text = text.replace("o", "ö", 1)
    assert parse_file(file_name, text.encode(encoding)) == parse_file(file_name, text)


def test_markdown_markup_is_removed(parse_file):
    lines = parse_file("a.md", MARKDOWN).lines
    expected_texts = ["Book", "One", "A very long road.", "First", "Second", "Two", "a, b", "c, d"]
    assert [line.text for line in lines] == expected_texts
    assert [line.chapter for line in lines if line.chapter] == ["Book", "One", "Two"]


def test_markdown_speaker_labels_may_be_bold(parse_file):
    lines = parse_file("a.md", "**Anna:** Hello.\n**Bob**: Hi.").lines
    assert [(line.speaker, line.text) for line in lines] == [("Anna", "Hello."), ("Bob", "Hi.")]


def test_epub_is_read_in_spine_order_without_navigation_or_notes(write_epub):
    expected_blocks = ["I The Gate", "It was shut fast & barred.", "The Road", "It was long.", "* * *", "We walked."]
    assert read_plain_text(write_epub()) == "\n\n".join(expected_blocks)


def test_epub_headings_start_chapters(write_epub):
    assert [line.chapter for line in read_script(write_epub()).lines] == ["I The Gate", None, "The Road", None, None]


@pytest.mark.parametrize(
    ("replacements", "reason"),
    [
        ({"META-INF/encryption.xml": '<e><CipherReference URI="b.xhtml"/></e>'}, "locked with DRM"),
        ({"OPS/a.opf": "<package"}, "damaged"),
        ({"b.xhtml": " " * 101 * 2**20}, "more than 100 MB"),
        ({"b.xhtml": bytes(range(256))}, "not UTF-8"),
        ({"b.xhtml": "<div>" * 2000}, "nested more than 1,000 levels"),
    ],
    ids=["encrypted", "malformed", "oversized", "binary", "nested"],
)
def test_unreadable_epub_is_rejected_with_its_reason(write_epub, replacements, reason):
    with pytest.raises(Refused, match=reason):
        read_script(write_epub(replacements))


def test_subtitles_keep_their_times_without_markup(parse_file):
    values = [(line.start, line.end, line.text) for line in parse_file("a.srt", SRT).lines]
    assert values == [(1, 3.5, "Hello there, my friend."), (60.25, 62, "42")]


def test_webvtt_gives_the_same_script_as_srt(parse_file):
    cues = SRT.replace(",0", ".0").replace(",5", ".5").replace(",2", ".2")
    assert parse_file("a.vtt", f"WEBVTT\n\n{cues}") == parse_file("a.srt", SRT)


def test_speakers_in_one_cue_divide_its_duration(parse_file):
    lines = parse_file("a.srt", "1\n00:00:01,000 --> 00:00:03,000\n- Anna: Go on.\n- Bob: I will.").lines
    assert [(line.speaker, line.start, line.end) for line in lines] == [("Anna", 1, 1.923), ("Bob", 1.923, 3)]


@pytest.mark.parametrize(
    ("file_name", "content", "reason"),
    [
        ("a.txt", "?! …", "nothing to say"),
        ("a.txt", "Wait. [pause long]", r"“\[pause long\]” is not understood"),
        ("a.txt", "Wait. [pause 9999]", "from 0 to 600"),
        ("a.txt", "[speed 9] Go.", "speed must be from 0.25 to 4"),
        ("a.srt", "Just words.", "needs a line of times"),
        ("a.srt", SRT.replace("00:00:04,000", "four"), "needs a line of times"),
        ("a.srt", SRT.replace("03,500", "00,500"), "subtitle 1 must end after it starts"),
    ],
)
def test_invalid_script_is_rejected_with_its_reason(parse_file, file_name, content, reason):
    with pytest.raises(Refused, match=reason):
        parse_file(file_name, content)


@pytest.mark.parametrize("content", ["Wait. [pause long]", b"\0"], ids=["syntax", "encoding"])
def test_error_message_names_the_file_once(parse_file, content):
    with pytest.raises(Refused) as error_info:
        parse_file("broken.txt", content)
    assert str(error_info.value).count("broken.txt") == 1


@given(paragraph_texts)
def test_sentence_splitting_preserves_the_text(text):
    assert " ".join(split_unnormalized_sentences(text, 20)) == text


@given(paragraph_texts)
def test_split_cues_cover_the_text_and_time_in_two_rows_each(text):
    cues = list(split_cue(Cue(2, 9, text)))
    assert " ".join(cue.text for cue in cues).split() == text.split()
    assert cues[0].start == 2
    assert cues[-1].end == pytest.approx(9)
    assert all(cue.text.count("\n") <= 1 for cue in cues)


@given(st.text("aA:[]#*\n .1", max_size=60))
def test_arbitrary_text_is_parsed_or_rejected(text):
    try:
        lines = parse_script(parse_plain_text(text)).lines
    except Refused:
        return
    assert all(line.text.strip() and line.pause >= 0 for line in lines)


def test_written_subtitles_replace_markup_characters(tmp_path):
    path = tmp_path / "a.srt"
    write_cues(path, [Cue(1, 2.5, "Zoë {said}\n<b>so")])
    assert read_cues(path) == [Cue(1, 2.5, "Zoë (said)\n‹b›so")]
