"""Reads Markdown, including the HTML in it."""

import html
import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from timbrel.errors import Refused
from timbrel.projects.blocks import Document
from timbrel.projects.html_blocks import BLOCK_TAGS, HtmlReader
from timbrel.projects.html_tree import OPTIONAL_END_TAGS, VOID_TAGS, parse_html
from timbrel.text.segmentation import clean_text

MAX_MARKDOWN_DEPTH = 100
FRONT_MATTER_PATTERN = re.compile(
    r"\A\s*---[ \t]*\n(?=[\w-]+:)(?=[a-z]).{0,5000}?\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL
)
FOOTNOTE_REFERENCE_PATTERN = re.compile(r"\[\^([^\s\[\]]+)\]")
# A definition continues to the next blank line, and through the indented paragraphs after it.
FOOTNOTE_PATTERN = re.compile(
    r"^\[\^([^\s\[\]]+)\]:.*(?:\n(?!\[\^|#)[ \t]*\S.*|\n(?:[ \t]*\n)++(?: {4}|\t).*)*", re.MULTILINE
)
CHECKBOX_PATTERN = re.compile(r"^([ \t]*[-*+] )\[[ xX]\] ", re.MULTILINE)
TAG_NAME_PATTERN = re.compile(r"<(/?[A-Za-z][\w:-]*)")
# Without its end, each of these would take in the rest of the document.
RAW_TEXT_DELIMITERS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<plaintext": "</plaintext"} | {
    f"<{tag}": f"</{tag}" for tag in "style script textarea title pre xmp iframe noembed noframes template".split()
}
FORMATTING_TAGS = frozenset("a b i u s em strong span font small big sub sup code kbd mark".split())
MARKUP_TAGS = BLOCK_TAGS | VOID_TAGS | OPTIONAL_END_TAGS | FORMATTING_TAGS


def parse_markdown(text: str) -> Document:
    """Parse `text` without its front matter and footnotes. Raises `Refused` if it is nested too deeply."""
    text = FRONT_MATTER_PATTERN.sub("", clean_text(text))
    text = CHECKBOX_PATTERN.sub(r"\1", _remove_footnotes(text))
    reader = HtmlReader()
    blocks = reader.read_page(parse_html(_render_markdown(text, allow_html_blocks=True)))
    return Document(blocks, warnings=reader.list_warnings())


def _remove_footnotes(text: str) -> str:
    labels = set(FOOTNOTE_PATTERN.findall(text))
    body = FOOTNOTE_PATTERN.sub("", text)
    return FOOTNOTE_REFERENCE_PATTERN.sub(lambda match: "" if match[1] in labels else match[0], body)


def _render_markdown(text: str, *, allow_html_blocks: bool) -> str:
    parser = MarkdownIt("commonmark", {"breaks": True, "maxNesting": MAX_MARKDOWN_DEPTH})
    # Parsed as code, an indented paragraph would keep its asterisks.
    parser.enable(["table", "strikethrough"]).disable(["code"] if allow_html_blocks else ["code", "html_block"])
    tokens = parser.parse(text)
    for token in tokens:
        if token.level >= MAX_MARKDOWN_DEPTH - 1:
            raise Refused(f"its lists or quotations are nested more than {MAX_MARKDOWN_DEPTH} levels deep.")
        if token.type == "html_block" and _has_unclosed_raw_text(token.content):
            token.content = _render_markdown(token.content, allow_html_blocks=False)
        _escape_stray_tags(token.children or [])
    return str(parser.renderer.render(tokens, parser.options, {}))


def _has_unclosed_raw_text(markup: str) -> bool:
    markup = markup.lower()
    return any(markup.rfind(start) > markup.rfind(end) for start, end in RAW_TEXT_DELIMITERS.items())


def _escape_stray_tags(tokens: Sequence[Token]) -> None:
    """Convert to text each start tag that its paragraph does not close, as in "a <style> element" or "List<Item>"."""
    closed_tags = set()
    for token in reversed(tokens):
        if token.type != "html_inline" or not (match := TAG_NAME_PATTERN.match(token.content)):
            continue
        tag = match[1].lower()
        if tag.startswith("/"):
            closed_tags.add(tag[1:])
        elif tag in closed_tags:
            closed_tags.remove(tag)
        elif tag not in MARKUP_TAGS and not token.content.endswith("/>"):
            token.content = html.escape(f" {token.content[1:-1]} ")
