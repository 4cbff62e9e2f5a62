"""Parses an EPUB's table of contents, applies its chapters to the text, and removes printed copies of it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from xml.etree import ElementTree

from selectolax.lexbor import LexborHTMLParser

from timbrel.projects.blocks import TextBlock
from timbrel.projects.html_blocks import resolve_link
from timbrel.projects.html_tree import get_attribute, get_text, iter_ancestors
from timbrel.text.segmentation import clean_text, count_characters

CONTENTS_TITLE_PATTERN = re.compile(
    r"(?:(?:table of |brief )?contents|table des matières|sommaire|inhalt(?:sverzeichnis)?|[ií]ndice|目次|目录)\W?",
    re.IGNORECASE,
)
UNSPOKEN_TITLE_PATTERN = re.compile(r"\b(?:cover|contents|(?:foot|end)?notes|index)\b", re.IGNORECASE)
PART_TITLE_PATTERN = re.compile(r"(?:part|book|volume|act|partie|parte|livre|libro|teil|buch)\b", re.IGNORECASE)
MIN_LINK_LIST_LENGTH = 3
MAX_TITLE_CHARS = 15  # of a title that ends like a sentence, such as "Chapter 12."
MAX_CONTENTS_ENTRY_CHARS = 150


@dataclass(frozen=True)
class ContentsEntry:
    """An entry of the table of contents."""

    title: str
    page_name: str
    anchor: str  # empty for the start of the page
    parent_index: int | None


def parse_navigation_document(tree: LexborHTMLParser, name: str) -> list[ContentsEntry]:
    """Return the entries of an EPUB 3 navigation document, in document order."""
    navigations = tree.css("nav")
    contents = [node for node in navigations if "toc" in get_attribute(node, "epub:type").split()] or navigations
    entries: list[ContentsEntry] = []
    indices_by_item: dict[int, int] = {}
    for item in contents[0].css("li") if contents else []:
        link = item.css_first("a[href]")
        label = next((child for child in item.iter() if child.tag not in ("ol", "ul")), link)
        if link is None or label is None:
            continue
        parent_indices = (indices_by_item.get(node.mem_id) for node in iter_ancestors(item))
        parent_index = next((index for index in parent_indices if index is not None), None)
        for annotation in label.css("rt, rp"):
            annotation.decompose()
        indices_by_item[item.mem_id] = len(entries)
        title = clean_text(get_text(label) or get_attribute(link, "title"))
        entries.append(ContentsEntry(title, *resolve_link(name, get_attribute(link, "href")), parent_index))
    return entries


def parse_ncx(root: ElementTree.Element, name: str) -> list[ContentsEntry]:
    """Return the entries of an EPUB 2 NCX file, in document order."""
    entries: list[ContentsEntry] = []
    parent_indices: dict[ElementTree.Element, int] = {}
    for point in root.iterfind(".//{*}navPoint"):
        content = point.find("{*}content")
        if content is None:
            continue
        parent_indices |= dict.fromkeys(point, len(entries))
        title = clean_text(" ".join(point.findtext("{*}navLabel/{*}text", "").split()))
        entries.append(ContentsEntry(title, *resolve_link(name, content.get("src", "")), parent_indices.get(point)))
    return entries


def remove_printed_contents(blocks: Sequence[TextBlock], is_contents_page: bool) -> list[TextBlock]:
    """Remove lists of links and their heading. `is_contents_page` is whether the package declares the page as one."""
    paragraphs = [block for block in blocks if block.is_link or not block.heading_level]
    has_title = bool(blocks and CONTENTS_TITLE_PATTERN.fullmatch(blocks[0].text))
    has_prose = any(_is_prose(block) for block in paragraphs)
    has_only_links = len(paragraphs) > 1 and all(block.is_link for block in paragraphs)
    is_title_page = len(blocks) < MIN_LINK_LIST_LENGTH and all(block.heading_level for block in blocks)
    if (has_only_links and not is_title_page) or ((is_contents_page or has_title) and not has_prose):
        return []
    remaining_blocks: list[TextBlock] = []
    for is_list, group in groupby(blocks, key=lambda block: block.is_link and not block.heading_level):
        run = list(group)
        if is_list and remaining_blocks and CONTENTS_TITLE_PATTERN.fullmatch(remaining_blocks[-1].text):
            remaining_blocks.pop()
        elif not is_list or len(run) < MIN_LINK_LIST_LENGTH:
            remaining_blocks += run
    return remaining_blocks


def assign_chapters(pages: Mapping[str, Sequence[TextBlock]], entries: Sequence[ContentsEntry]) -> list[TextBlock]:
    """Return the blocks of `pages`, with the title of each chapter on its first block."""
    blocks: list[TextBlock] = []
    block_indices: dict[tuple[str, str], int] = {}
    for name, page_blocks in pages.items():
        block_indices[name, ""] = len(blocks)
        for index, block in enumerate(page_blocks):
            block_indices |= {(name, anchor): len(blocks) for anchor in block.anchors}
            blocks.append(replace(block, starts_page=index == 0))
    titles: dict[int, str] = {}
    visited_names = set()
    for entry in _select_chapters(entries):
        block_index = block_indices.get((entry.page_name, entry.anchor))
        page_index = block_indices.get((entry.page_name, ""), len(blocks))
        is_unspoken = UNSPOKEN_TITLE_PATTERN.search(entry.title) or CONTENTS_TITLE_PATTERN.fullmatch(entry.title)
        if block_index is not None and pages[entry.page_name]:
            titles[block_index] = entry.title
        elif page_index < len(blocks) and entry.page_name not in visited_names and not is_unspoken:
            # The anchor is missing, or the page is only an image, such as a chapter's title.
            titles.setdefault(page_index, entry.title)
        visited_names.add(entry.page_name)
    section_count = sum(
        bool(block.heading_level and not following.heading_level) for block, following in pairwise(blocks)
    )
    if len(titles) == 1 and section_count > 1:  # a placeholder such as "Start" says less than the headings
        return blocks
    for index, title in titles.items():
        block = blocks[index]
        is_title = block.text.casefold() == title.casefold()
        blocks[index] = replace(block, chapter=title, heading_level=block.heading_level or int(is_title))
    return blocks


def _is_prose(block: TextBlock) -> bool:
    has_final_punctuation = block.text.endswith(tuple(".,;!?”。，！？」"))
    is_sentence = has_final_punctuation and count_characters(block.text) > MAX_TITLE_CHARS and not block.text.isupper()
    return not block.is_link and (is_sentence or len(block.text) > MAX_CONTENTS_ENTRY_CHARS)


def _select_chapters(entries: Sequence[ContentsEntry]) -> list[ContentsEntry]:
    """Return the entries that are parts or chapters, without the sections that share their parent's page."""
    children = defaultdict[int | None, list[ContentsEntry]](list)
    for entry in entries:
        children[entry.parent_index].append(entry)
    container_indices: set[int | None] = {None}
    for index, entry in enumerate(entries):
        is_only_root = entry.parent_index is None and len(children[None]) == 1
        spans_pages = any(child.page_name != entry.page_name for child in children[index])
        if is_only_root or spans_pages or PART_TITLE_PATTERN.match(entry.title):
            container_indices.add(index)
    return [entry for entry in entries if entry.parent_index in container_indices]
