"""Extracts the text of HTML pages that is read aloud: no notes, page numbers, line numbers or hidden text."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from selectolax.lexbor import LexborHTMLParser, LexborNode

from timbrel.projects.blocks import TextBlock
from timbrel.projects.html_tree import StyleRule, compute_styles, get_attribute, get_text, iter_ancestors
from timbrel.text.segmentation import clean_text, has_words

HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
BLOCK_TAGS = frozenset(HEADING_LEVELS).union(
    "address article aside blockquote body caption center dd details div dl dt fieldset figcaption figure".split(),
    "footer header hgroup hr legend li main ol p pre section summary table tr ul".split(),
)
SKIPPED_TAGS = frozenset("head title script style template nav rt rp audio video iframe select epub:case".split())
NOTE_ROLES = frozenset("footnote footnotes endnote endnotes rearnote rearnotes".split())
NAVIGATION_ROLES = frozenset("toc landmarks page-list pagelist loi lot backlink".split())
NOTE_CLASS_PATTERN = re.compile(r"(?:foot|end|rear)[-_]?notes?(?:[-_]?(?:text|item|list|\d+))?")
REFERENCE_CLASS_PATTERN = re.compile(r"(?:(?:foot|end)?note|fn)[-_]?(?:ref|reference|anchor|link|marker)")
NUMBERING_CLASS_PATTERN = re.compile(r"(?:page|pg|line|l|verse)[-_]?(?:num|number|no|break)")
NUMBERING_PATTERN = re.compile(r"\W*(?:(?:page|pg|p)\W*)?(?:\d+|[ivxlcdm]+)?\W*", re.IGNORECASE)
FORMULA_CLASS_PATTERN = re.compile(r"math|equation|formula|gaiji", re.IGNORECASE)
NOTE_MARKER_PATTERN = re.compile(r"[\[({]?(?:\d{1,4}|[a-z]|[ivx]{1,5}|[*†‡§¶]{1,3})[\])}]?", re.IGNORECASE)
NOTE_NUMBERS_PATTERN = re.compile(r"[\[(]?\d{1,3}(?:[,–-] ?\d{1,3})*[\])]?|[*†‡§]+")
NOTES_HEADING_PATTERN = re.compile(r"(?:foot|end)?notes?\W?", re.IGNORECASE)
EXPONENT_PATTERN = re.compile(r"[-−–+]?\d+")
# A number, a variable, a unit or a closing parenthesis.
EXPONENT_BASE_PATTERN = re.compile(r"(?:\d|(?<![^\W\d])(?<!['’])(?:[^\W\dI]|[kcmd]m|ft|yd|mi|sin|cos|tan)|\w\))$")
EXTERNAL_LINK_PATTERN = re.compile(r"[A-Za-z][\w+.-]*:|//")
SUPERSCRIPT_CHARACTERS = str.maketrans("0123456789-−–+", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁻⁻⁺")
LINEAR_MATH_TAGS = frozenset("math mrow mi mn mo mtext mspace mstyle".split())
# TeX source, or a converter's placeholder.
UNSPOKEN_ALT_TEXT_PATTERN = re.compile(
    r"\\|not available|unavailable|\bno alt|^(?:math|equation|formula|image)\W*\d*$", re.IGNORECASE
)
LIST_STYLES = {"a": "lower-alpha", "A": "upper-alpha"}
CONTEXT_CHARS = 12
SCENE_BREAK_TEXT = "* * *"

FORMULA_WARNING = "A formula has no spoken text alternative, so it is incomplete or omitted"
IMAGE_WARNING = "An image is skipped"
INDEX_WARNING = "An index is skipped"
MARKER_WARNING = "A superscript without a link is skipped as a note marker"
EXPONENT_WARNING = "A superscript after a number is read as an exponent, but may be a note marker"


def resolve_link(page_name: str, href: str) -> tuple[str, str]:
    """Return the archive entry and the fragment that `href` in the entry `page_name` points to."""
    path, _, fragment = href.partition("#")
    if path:
        page_name = posixpath.normpath(posixpath.join(posixpath.dirname(page_name), unquote(path))).lstrip("/")
    return page_name, unquote(fragment)


class HtmlReader:
    """Reads the pages of one document. They must come in reading order, since a reference identifies its note."""

    def __init__(self) -> None:
        self.note_labels: dict[tuple[str, str], str] = {}  # by the page and id of each referenced note
        self.warning_counts = Counter[str]()

    def read_page(self, tree: LexborHTMLParser, name: str = "", rules: Iterable[StyleRule] = ()) -> list[TextBlock]:
        return _BlockExtractor(self, tree, name, rules).extract_blocks()

    def list_warnings(self) -> list[str]:
        return [
            f"{warning} ({count:,} times)." if count > 1 else f"{warning}."
            for warning, count in self.warning_counts.items()
        ]


@dataclass(frozen=True)
class _Context:
    """The state that an element passes to its descendants."""

    block: LexborNode
    heading_level: int = 0
    is_preformatted: bool = False
    is_link: bool = False
    is_superscript: bool = False


class _BlockExtractor:
    """Traverses one page without recursion."""

    def __init__(self, reader: HtmlReader, tree: LexborHTMLParser, name: str, rules: Iterable[StyleRule]) -> None:
        self._reader = reader
        self._tree = tree
        self._name = name
        self._styles = compute_styles(tree, rules)
        self._blocks: list[TextBlock] = []
        self._item_labels: dict[int, str] = {}  # by the `mem_id` of a list item
        self._skipped_ids: set[int] = set()
        self._pending_anchors: list[str] = []  # the ids since the latest text
        self._pending_label = ""
        self._reset_block()

    def extract_blocks(self) -> list[TextBlock]:
        body = self._tree.body
        stack = [] if body is None else [(body, _Context(body), False)]
        while stack:
            node, context, is_exit = stack.pop()
            if is_exit:
                self._end_element(node)
            elif context.block.mem_id in self._skipped_ids or node.mem_id in self._skipped_ids:
                continue
            elif node.is_text_node:
                self._append_text(node.text_content or "", context)
            elif node.is_element_node and (child_context := self._start_element(node, context)):
                stack.append((node, context, True))
                stack += [(child, child_context, False) for child in reversed(list(node.iter(include_text=True)))]
        self._flush_block()
        return self._blocks

    @cached_property
    def _page_note_numbers(self) -> set[str]:
        """The numbers that the notes on this page start with."""
        nodes = [node for node in self._tree.css("p > sup") if node.prev is None]
        nodes += self._tree.css("p[class*=note], [class*=note] > p, aside")
        return {match[1] for node in nodes if (match := re.match(r"\W*(\d+)", node.text()))}

    @cached_property
    def _wordless_heading_ids(self) -> set[int]:
        return {node.mem_id for node in self._tree.css(", ".join(HEADING_LEVELS)) if not has_words(node.text())}

    def _reset_block(self) -> None:
        self._fragments: list[str] = []
        self._anchors: list[str] = []
        self._heading_level = 0
        self._warning = ""
        self._preceding_text = ""  # the end of the block so far; empty until it has a visible character
        self._has_linked_text = False
        self._has_unlinked_words = False

    def _flush_block(self) -> None:
        """End the current block, and append it to the result unless it is empty."""
        raw_lines = clean_text("".join(self._fragments)).split("\n")
        lines = [" ".join(line.split()) for line in raw_lines if line.strip()]
        if lines:
            separator = " " if self._heading_level else "\n"
            block = TextBlock(
                separator.join(lines).replace(" ,", ","),
                self._heading_level,
                warning=self._warning,
                anchors=tuple(self._anchors),
                is_link=self._has_linked_text and not self._has_unlinked_words,
            )
            self._blocks.append(block)
        self._reset_block()

    def _append_text(self, text: str, context: _Context) -> None:
        if text.strip():
            self._fragments.append(self._pending_label)
            self._pending_label = ""
            self._anchors += self._pending_anchors
            self._pending_anchors = []
            self._heading_level = context.heading_level
            self._has_linked_text |= context.is_link
            self._has_unlinked_words |= not context.is_link and any(map(str.isalpha, text))
        self._append_fragment(text if context.is_preformatted else text.replace("\n", " "))

    def _append_fragment(self, text: str) -> None:
        self._fragments.append(text)
        if self._preceding_text or text.strip():
            self._preceding_text = (self._preceding_text + text)[-CONTEXT_CHARS:]

    def _add_warning(self, warning: str) -> None:
        self._reader.warning_counts[warning] += 1
        self._warning = f"{warning}."

    def _get_style(self, node: LexborNode, name: str) -> str:
        return self._styles.get(node.mem_id, {}).get(name, "")

    def _is_superscript(self, node: LexborNode) -> bool:
        return node.tag == "sup" or self._get_style(node, "vertical-align") == "super"

    def _start_element(self, node: LexborNode, context: _Context) -> _Context | None:
        """Process the start of `node`. Return the context of its children, or None if they are skipped."""
        tag = node.tag or ""
        is_block = tag in BLOCK_TAGS
        if is_block:
            self._flush_block()
        anchors = _list_anchors(node)
        if self._skip_note(node, anchors, context):
            return None
        self._pending_anchors += anchors
        if self._skip_reference(node, context) or self._is_unspoken(node):
            return None
        if tag in ("img", "svg"):
            self._append_image(node, context)
            return None
        if tag.rpartition(":")[2] == "math":
            self._append_formula(node, context)
            return None
        is_superscript = not is_block and self._is_superscript(node)
        if is_superscript and self._append_superscript(node, context):
            return None
        if tag == "hr":
            self._blocks.append(TextBlock(SCENE_BREAK_TEXT))
        elif tag == "br" or self._get_style(node, "display") == "block":
            self._append_fragment("\n")
        elif tag in ("td", "th") and self._preceding_text.strip(", \n"):
            self._append_fragment("" if self._preceding_text.rstrip().endswith(",") else ", ")
        elif tag == "sub" and self._preceding_text[-1:].isdigit():
            self._append_fragment(" ")
        if tag == "ol":
            self._number_items(node)
        self._pending_label += self._item_labels.get(node.mem_id, "")
        return _Context(
            node if is_block else context.block,
            HEADING_LEVELS.get(tag, context.heading_level),
            context.is_preformatted or tag == "pre",
            context.is_link or _is_internal_link(node),
            context.is_superscript or is_superscript,
        )

    def _end_element(self, node: LexborNode) -> None:
        if node.tag in BLOCK_TAGS:
            self._flush_block()
        elif self._get_style(node, "display") == "block":
            self._append_fragment("\n")
        if node.tag == "li":
            self._pending_label = ""

    def _is_unspoken(self, node: LexborNode) -> bool:
        roles = _list_roles(node)
        if "index" in roles:
            self._reader.warning_counts[INDEX_WARNING] += 1
        if node.tag in SKIPPED_TAGS or "index" in roles or not NAVIGATION_ROLES.isdisjoint(roles):
            return True
        if "hidden" in node.attributes or get_attribute(node, "aria-hidden") == "true":
            return True
        if self._get_style(node, "display") == "none" or self._get_style(node, "visibility") == "hidden":
            return True
        # Such a class may also be on a paragraph that starts a page.
        is_numbering = "pagebreak" in roles or _has_class(node, NUMBERING_CLASS_PATTERN)
        if not is_numbering or node.tag == "hr" or node.tag in HEADING_LEVELS:
            return False
        return bool(NUMBERING_PATTERN.fullmatch(get_text(node)[:80]))

    def _skip_note(self, node: LexborNode, anchors: list[str], context: _Context) -> bool:
        """Skip the note that `node` is or starts, and return whether there is one."""
        note = None
        if not NOTE_ROLES.isdisjoint(_list_roles(node)) or _has_class(node, NOTE_CLASS_PATTERN):
            note = None if _is_internal_link(node) or node.tag == "sup" else node
        for anchor in anchors:
            label = self._reader.note_labels.get((self._name, anchor))
            if label is not None and note is None and not has_words(self._preceding_text):
                note = _find_note(node, context.block, label)
        if note is None:
            return False
        self._skipped_ids.add(note.mem_id)
        if note.tag in BLOCK_TAGS:
            self._reset_block()
            self._pending_anchors = []
            while self._blocks and self._blocks[-1].text == SCENE_BREAK_TEXT:
                self._blocks.pop()
            if self._blocks and NOTES_HEADING_PATTERN.fullmatch(self._blocks[-1].text):
                self._blocks.pop()
        return True

    def _skip_reference(self, node: LexborNode, context: _Context) -> bool:
        """Record the note that `node` refers to, and return whether `node` is only a marker."""
        is_declared = "noteref" in _list_roles(node) or _has_class(node, REFERENCE_CLASS_PATTERN)
        if node.tag in BLOCK_TAGS or not (is_declared or _is_internal_link(node)):
            return False
        text = get_text(node)
        is_marker = bool(NOTE_MARKER_PATTERN.fullmatch(text))
        if not is_declared:
            if not is_marker or not self._preceding_text:
                return False
            is_raised = context.is_superscript or any(map(self._is_superscript, node.traverse()))
            is_symbol = text[0] in "[{*†‡"
            # The links in "see chapter 3" and "pages 3–4" are text.
            is_attached = self._preceding_text[-1].isalnum() or self._preceding_text[-1] in ".,;:!?”’\"')["
            is_note_link = _has_class(node, NOTE_CLASS_PATTERN)
            if not (is_raised or is_symbol or is_note_link or (is_attached and not text.isalpha())):
                return False
        link = node.css_first("a[href]") or node
        self._reader.note_labels[resolve_link(self._name, get_attribute(link, "href"))] = text.strip("[](){}")
        # A reference may also be made of the annotated words themselves.
        return is_marker or any(map(str.isdigit, text)) or not has_words(text)

    def _append_superscript(self, node: LexborNode, context: _Context) -> bool:
        """Convert an exponent or skip a note marker. Return False for any other superscript, as in "1st"."""
        text = get_text(node)
        if links := [link for link in node.css("a[href]") if _is_internal_link(link)]:
            if not NOTE_NUMBERS_PATTERN.fullmatch(text) or not self._preceding_text:
                return False
            for link in links:
                self._reader.note_labels[resolve_link(self._name, get_attribute(link, "href"))] = get_text(link)
            return True
        following_text = "" if node.next is None else node.next.text_content or ""
        if following_text.startswith(("/", "⁄")):  # the numerator of a fraction
            self._append_fragment(" ")
            return False
        if text in self._page_note_numbers and self._preceding_text[-1:].isdigit():
            self._add_warning(MARKER_WARNING)
            return True
        if EXPONENT_PATTERN.fullmatch(text) and EXPONENT_BASE_PATTERN.search(self._preceding_text):
            if self._preceding_text[-1].isdigit() and not re.search(r"\b10$", self._preceding_text):
                if len(re.findall(r"\d+", self._preceding_text)[-1]) > 3:  # a year
                    self._add_warning(MARKER_WARNING)
                    return True
                self._add_warning(EXPONENT_WARNING)
            self._append_text(text.translate(SUPERSCRIPT_CHARACTERS), context)
            return True
        if NOTE_NUMBERS_PATTERN.fullmatch(text):
            self._add_warning(MARKER_WARNING)
            return True
        return False

    def _append_image(self, node: LexborNode, context: _Context) -> None:
        """Append the alt text of an image that stands for text: an initial, a heading or a formula."""
        alt_text = get_attribute(node, "alt").strip() or get_attribute(node, "aria-label").strip()
        is_formula = FORMULA_CLASS_PATTERN.search(f"{get_attribute(node, 'class')} {get_attribute(node, 'role')}")
        is_initial = len(alt_text.strip("“‘\"'")) == 1
        is_heading = context.block.mem_id in self._wordless_heading_ids
        if alt_text and (is_formula or is_initial or is_heading) and not UNSPOKEN_ALT_TEXT_PATTERN.search(alt_text):
            self._append_text(alt_text, context)
        elif is_formula:
            self._add_warning(FORMULA_WARNING)
        elif self._preceding_text:
            self._add_warning(IMAGE_WARNING)
        else:
            self._reader.warning_counts[IMAGE_WARNING] += 1

    def _append_formula(self, node: LexborNode, context: _Context) -> None:
        text = get_attribute(node, "alttext").strip() or get_attribute(node, "aria-label").strip()
        if not text or UNSPOKEN_ALT_TEXT_PATTERN.search(text):
            tags = {(element.tag or "").rpartition(":")[2] for element in node.traverse()}
            text = " ".join(node.text(separator=" ").split()) if tags <= LINEAR_MATH_TAGS else ""
            self._add_warning(FORMULA_WARNING)
        self._append_text(f" {text}" if self._preceding_text[-1:].isalnum() else text, context)

    def _number_items(self, node: LexborNode) -> None:
        items = [child for child in node.iter() if child.tag == "li"]
        step = -1 if "reversed" in node.attributes else 1
        number = _parse_integer(get_attribute(node, "start"), default=len(items) if step < 0 else 1)
        list_style = self._get_style(node, "list-style") or LIST_STYLES.get(get_attribute(node, "type"), "")
        for item in items:
            number = _parse_integer(get_attribute(item, "value"), default=number)
            style = self._get_style(item, "list-style") or list_style
            if ("alpha" in style or "latin" in style) and 1 <= number <= 26:
                self._item_labels[item.mem_id] = f"{chr(ord('A') + number - 1)}. "
            elif "none" not in style:
                self._item_labels[item.mem_id] = f"{number}. "
            number += step


def _find_note(target: LexborNode, block: LexborNode, label: str) -> LexborNode | None:
    """Return the note that contains the link target, or None if the link is a cross-reference to the main text."""
    note: LexborNode | None = target if target.tag in BLOCK_TAGS else block
    if note is block and not get_text(target):  # an empty anchor may precede the note
        sibling = target.next
        while sibling is not None and sibling.is_empty_text_node:
            sibling = sibling.next
        if sibling is not None and sibling.tag in BLOCK_TAGS:
            note = sibling
    if note is None or note.tag in ("body", "section") or note.css_first("h1, h2, h3") is not None:
        return None
    starts_with_label = re.match(rf"\W*{re.escape(label)}(?!\d)", get_text(note))
    is_item = any(node.tag in ("li", "aside") for node in (note, *iter_ancestors(note)))
    return note if starts_with_label or is_item else None


def _list_anchors(node: LexborNode) -> list[str]:
    anchors = [get_attribute(node, "id"), get_attribute(node, "name") if node.tag == "a" else ""]
    return [anchor for anchor in anchors if anchor]


def _list_roles(node: LexborNode) -> list[str]:
    roles = f"{get_attribute(node, 'epub:type')} {get_attribute(node, 'role')}".split()
    return [role.removeprefix("doc-") for role in roles]


def _has_class(node: LexborNode, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, get_attribute(node, "class").lower().split()))


def _is_internal_link(node: LexborNode) -> bool:
    href = get_attribute(node, "href") if node.tag == "a" else ""
    return bool(href) and not EXTERNAL_LINK_PATTERN.match(href)


def _parse_integer(text: str, default: int) -> int:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text.strip()) else default
