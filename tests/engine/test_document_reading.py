"""Reading the text, chapters and metadata of EPUB and Markdown files."""

import zipfile
from pathlib import Path

import pytest

from timbrel import Refused
from timbrel.projects.documents import read_document, read_plain_text
from timbrel.projects.html_blocks import EXPONENT_WARNING, FORMULA_WARNING, MARKER_WARNING
from timbrel.projects.markdown import parse_markdown
from timbrel.projects.parser import read_script

SAMPLE_DIRECTORY = Path(__file__).with_name("documents")
NAVIGATION_ITEM = '<item id="nav" href="nav.xhtml" properties="nav"/>'


def list_texts(document):
    return [block.text for block in document.blocks]


def list_chapters(script):
    return [(line.chapter, line.text) for line in script.lines if line.chapter is not None]


@pytest.fixture
def write_epub(tmp_path):
    """A function that writes the pages p0.xhtml, p1.xhtml and so on to an EPUB file, and returns the path."""

    def write_pages(*pages, metadata="", items="", entries=None):
        path = tmp_path / "book.epub"
        items += "".join(f'<item id="p{index}" href="p{index}.xhtml"/>' for index in range(len(pages)))
        spine = "".join(f'<itemref idref="p{index}"/>' for index in range(len(pages)))
        package = (
            f'<package xmlns:dc="http://purl.org/dc/elements/1.1/"><metadata>{metadata}</metadata>'
            f"<manifest>{items}</manifest><spine>{spine}</spine></package>"
        )
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("META-INF/container.xml", '<container><rootfile full-path="a.opf"/></container>')
            archive.writestr("a.opf", package)
            for index, page in enumerate(pages):
                archive.writestr(f"p{index}.xhtml", page)
            for name, content in (entries or {}).items():
                archive.writestr(name, content)
        return path

    return write_pages


@pytest.mark.parametrize(
    ("file_name", "expected_text"),
    [
        (
            "footnotes.epub",
            "The Mill|The mill closed in 1921. Nobody bought it. The owner kept 40 sheep on the hill.",
        ),
        ("contents-page.epub", "The Ferry|We crossed the river at dawn.|The Inn|The inn was full of drovers."),
        (
            "ordered-list.epub",
            "Bread|1. Warm the water in a pan.|2. Stir in the yeast and wait.|3. Add the flour by hand.|"
            "If it is too cold, go back to step 2.",
        ),
        ("inline-math.epub", "Sums|If x equals two then the line is straight."),
        ("utf16.epub", "A café by the sea."),
        (
            "html.md",
            "Notes|Put your rules in a style element at the top of the page.|"
            "This second paragraph matters a great deal.|Second part|So does this whole chapter.",
        ),
    ],
)
def test_sample_has_only_its_spoken_text(file_name, expected_text):
    assert list_texts(read_document(SAMPLE_DIRECTORY / file_name)) == expected_text.split("|")


@pytest.mark.parametrize(
    ("file_name", "expected_chapters"),
    [
        ("toc-chapters.epub", [(title, title) for title in ("The Ferry", "The Inn", "The Pass")]),
        ("two-headings.epub", [("Chapter 1. The Ferry", "Chapter 1"), ("Chapter 2. The Inn", "Chapter 2")]),
        ("roman-headings.epub", [(title, title) for title in ("I", "II", "IV", "V", "XIV")]),
    ],
)
def test_sample_has_its_chapters(file_name, expected_chapters):
    assert list_chapters(read_script(SAMPLE_DIRECTORY / file_name)) == expected_chapters


@pytest.mark.parametrize(
    ("page", "expected_texts"),
    [
        ('<p>40<a href="#n">2</a> sheep</p><h2>Notes</h2><p><a id="n"/>2. A count.</p>', ["40 sheep"]),
        ('<p>Go.<sup><a href="#a">1</a>,<a href="#b">2</a></sup></p><ol><li id="a">A</li></ol>', ["Go."]),
        ('<p>See part <a href="#a">3</a>.</p><p id="a">3 ships sailed.</p>', ["See part 3.", "3 ships sailed."]),
        ('<p>In 19<span class="pagenum">[Pg 7]</span>21<span class="linenum">10</span></p>', ["In 1921"]),
        ('<p class="pagebreak">It rained.</p>', ["It rained."]),
        ('<p>A<span hidden="">b</span><i style="display: none">c</i></p>', ["A"]),
        ('<style>p.a {display: block} p {display: none}</style><p class="a">A</p><p>B</p>', ["A"]),
        ("<p>The 1<sup>st</sup> 5 m<sup>2</sup> of 10<sup>6</sup></p>", ["The 1st 5 m² of 10⁶"]),
        ("<p>1<sup>1</sup>/<sub>2</sub> cups</p>", ["1 1/2 cups"]),
        ('<ol start="4"><li>A</li><li value="9">B<ol type="a"><li>C</li></ol></li></ol>', ["4. A", "9. B", "A. C"]),
        ('<ol style="list-style-type: none"><li>A</li></ol>', ["A"]),
        ('<h1><img alt="One"/></h1><p><img alt="T"/>he end</p>', ["One", "The end"]),
        ('<script src="a.js"/><p><![CDATA[a < b]]></p>', ["a < b"]),
        (
            '<h2>Contents</h2><p><a href="#a">One</a></p><h2 id="a">One</h2><p>We left at first light.</p>',
            ["One", "We left at first light."],
        ),
    ],
)
def test_page_has_only_its_spoken_text(write_epub, page, expected_texts):
    assert list_texts(read_document(write_epub(page))) == expected_texts


def test_endnotes_on_another_page_are_skipped(write_epub):
    text_page = '<link rel="stylesheet" href="a.css"/><p>Part 4 <a class="n" href="p1.xhtml#n">1</a></p>'
    notes_page = '<h1>Notes</h1><div id="n"><p><a href="p0.xhtml">1</a> A note.</p><p>More.</p></div>'
    path = write_epub(text_page, notes_page, entries={"a.css": ".n {vertical-align: super}"})
    assert read_plain_text(path) == "Part 4"


@pytest.mark.parametrize(
    ("markup", "expected_text", "warning"),
    [
        ("If <math><mi>x</mi><mo>=</mo><mn>2</mn></math>", "If x = 2", FORMULA_WARNING),
        ('If <math alttext="Alternative text not available"><mi>x</mi></math>', "If x", FORMULA_WARNING),
        ("If <m:math><m:mfrac><m:mn>1</m:mn><m:mn>2</m:mn></m:mfrac></m:math>", "If", FORMULA_WARNING),
        ("In 1921<sup>3</sup>", "In 1921", MARKER_WARNING),
        ("It closed.<sup>3</sup>", "It closed.", MARKER_WARNING),
        ('40<sup>2</sup> sheep</p><p class="footnote">2 A count.', "40 sheep", MARKER_WARNING),
        ("Take 2<sup>3</sup>", "Take 2³", EXPONENT_WARNING),
    ],
)
def test_uncertain_markup_gives_a_warning(write_epub, markup, expected_text, warning):
    script = read_script(write_epub(f"<p>{markup}</p>"))
    assert [(line.text, line.warning) for line in script.lines] == [(expected_text, f"{warning}.")]
    assert script.warnings == [f"{warning}."]


def test_entry_for_skipped_text_starts_no_chapter(write_epub):
    navigation = '<nav><li><a href="p0.xhtml#a">One</a></li><li><a href="p0.xhtml#n">Sources</a></li></nav>'
    page = '<p>Title</p><p id="a">A</p><section id="n" epub:type="rearnotes"><p>B</p></section>'
    path = write_epub(page, items=NAVIGATION_ITEM, entries={"nav.xhtml": navigation})
    assert list_chapters(read_script(path)) == [("One", "A")]


def test_navigation_document_gives_parts_and_chapters_without_sections(write_epub):
    navigation = (
        '<nav epub:type="toc"><ol><li><a href="p0.xhtml">Spring</a><ol>'
        '<li><a href="p1.xhtml">One</a><ol><li><a href="p1.xhtml#s">Section</a></li></ol></li>'
        '<li><a href="p1.xhtml#t">Two</a></li></ol></li><li><a href="p2.xhtml">Notes</a></li></ol></nav>'
    )
    pages = ["<p>A</p>", '<p>B</p><h2 id="s">C<a id="t"/></h2><p>D</p>', '<p role="doc-endnote">E</p>', "<p>F</p>"]
    path = write_epub(*pages, items=NAVIGATION_ITEM, entries={"nav.xhtml": navigation})
    assert list_chapters(read_script(path)) == [("Spring", "A"), ("One", "B"), ("Two", "D")]


@pytest.mark.parametrize(
    ("cover_metadata", "cover_properties"), [('<meta name="cover" content="c"/>', ""), ("", "cover-image")]
)
def test_metadata_comes_from_the_package(write_epub, cover_metadata, cover_properties):
    metadata = (
        "<dc:title>Le Café</dc:title><dc:language>fr-CA</dc:language><dc:creator>Zoë Roy</dc:creator>"
        f'<dc:creator id="i">A. Painter</dc:creator><meta refines="#i" property="role">ill</meta>{cover_metadata}'
    )
    item = f'<item id="c" href="c.png" properties="{cover_properties}"/>'
    script = read_script(write_epub("<p>Oui.</p>", metadata=metadata, items=item, entries={"c.png": b"\x89PNG"}))
    assert (script.title, script.author, script.language, script.cover) == ("Le Café", "Zoë Roy", "fr", b"\x89PNG")


@pytest.mark.parametrize(
    ("encoding", "text"), [("Shift_JIS", "今日は"), ("windows-1251", "Привет"), ("ISO-8859-1", "Été")]
)
def test_page_is_decoded_with_its_declared_encoding(write_epub, encoding, text):
    page = f'<?xml version="1.0" encoding="{encoding}"?><p>{text}</p>'
    assert read_plain_text(write_epub(page.encode(encoding))) == text
    assert read_plain_text(write_epub(page.encode())) == text


@pytest.mark.parametrize(
    ("markdown", "expected_texts"),
    [
        ("<script> loads code.\n\n# *Next*", ["script loads code.", "Next"]),
        ("A <textarea> holds a List<Item> value.\n\nB", ["A textarea holds a List Item value.", "B"]),
        ("<!-- open\n\nB", ["<!-- open", "B"]),
        ("<style>\np {}\n</style>\n\n<div>A <b>B</b></div>", ["A B"]),
        ("40[^a] sheep\n\n[^a]: A count.\n\n    More.\n\nEnd", ["40 sheep", "End"]),
        ("3. A\n4. B\n\n- [x] C", ["3. A", "4. B", "C"]),
        ("> " * 30 + "A", ["A"]),
    ],
)
def test_markdown_keeps_all_of_its_text(markdown, expected_texts):
    assert list_texts(parse_markdown(markdown)) == expected_texts


def test_deeply_nested_markdown_is_rejected():
    with pytest.raises(Refused, match="nested more than 100 levels"):
        parse_markdown("> " * 200 + "A")
