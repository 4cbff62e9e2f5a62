"""Reads the text, chapters and metadata of an EPUB file."""

import re
import zipfile
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from charset_normalizer.utils import any_specified_encoding
from selectolax.lexbor import LexborHTMLParser

from timbrel.errors import Refused, UnusableFileError
from timbrel.projects.blocks import Document, TextBlock
from timbrel.projects.epub_contents import (
    ContentsEntry,
    assign_chapters,
    parse_navigation_document,
    parse_ncx,
    remove_printed_contents,
)
from timbrel.projects.html_blocks import IMAGE_WARNING, HtmlReader, resolve_link
from timbrel.projects.html_tree import StyleRule, get_attribute, parse_html, parse_style_sheet
from timbrel.text.files import decode_text
from timbrel.text.segmentation import clean_text
from timbrel.types.request import MAX_TEXT_CHARS

MAX_EPUB_BYTES = 100 * 2**20  # of the entries that are read, uncompressed
MAX_COVER_BYTES = 10 * 2**20
ENCODING_DECLARATION_BYTES = 1024
CONTAINER_PATH = "META-INF/container.xml"
ENCRYPTION_PATH = "META-INF/encryption.xml"
NCX_MEDIA_TYPE = "application/x-dtbncx+xml"
COVER_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
ROLE_ATTRIBUTE = "{http://www.idpf.org/2007/opf}role"
LANGUAGE_TAG_PATTERN = re.compile(r"([a-z]{2})(?:[-_].*)?")
NON_LINEAR_WARNING = "A page outside the book's reading order is skipped"
DAMAGED_CONTENTS_WARNING = "The table of contents is damaged, so the chapters follow the headings"


def read_epub(path: Path) -> Document:
    """Read the book at `path`. Raises `Refused` if it is damaged, encrypted or too large."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _EpubReader(archive, path).read_document()
    except Refused:
        raise
    except OSError as error:
        raise UnusableFileError(path, str(error.strerror)) from error
    except Exception as error:  # zipfile's decompressors and the XML parser have their own exception types
        raise UnusableFileError(path, "it is not an EPUB book, or it is damaged") from error


class _EpubReader:
    """Reads the entries of an EPUB file, up to MAX_EPUB_BYTES in total."""

    def __init__(self, archive: zipfile.ZipFile, path: Path) -> None:
        self._archive = archive
        self._path = path
        self._entry_names = set(archive.namelist())
        self._remaining_bytes = MAX_EPUB_BYTES
        self._html_reader = HtmlReader()
        self._style_sheets: dict[str, list[StyleRule]] = {}
        root_file = next(self._read_xml(CONTAINER_PATH).iterfind(".//{*}rootfile"))
        self._package_name = root_file.attrib["full-path"]
        self._package = self._read_xml(self._package_name)
        self._items = {item.get("id"): item for item in self._package.iterfind(".//{*}manifest/{*}item")}
        self._encrypted_names = self._list_encrypted_names()

    def read_document(self) -> Document:
        pages = self._read_pages()
        entries = self._read_contents()
        titles = self._package.iterfind(".//{*}metadata//{*}title")
        language_tag = self._package.findtext(".//{*}metadata//{*}language", "")
        language_match = LANGUAGE_TAG_PATTERN.fullmatch(language_tag.strip().lower())
        return Document(
            assign_chapters(pages, entries),
            title=next(map(_get_element_text, titles), ""),
            author=", ".join(self._list_authors()),
            language=language_match[1] if language_match else None,
            cover=self._read_cover(),
            warnings=self._html_reader.list_warnings(),
        )

    def _read_pages(self) -> dict[str, list[TextBlock]]:
        """Return the blocks of each content document in reading order, without non-linear items."""
        contents_names = {
            self._resolve_name(reference)
            for reference in self._package.iterfind(".//{*}guide/{*}reference[@type='toc']")
            if "#" not in reference.get("href", "")
        }
        warning_counts = self._html_reader.warning_counts
        pages = {}
        char_count = 0
        for item_reference in self._package.iterfind(".//{*}spine/{*}itemref"):
            item = self._items[item_reference.get("idref")]
            name = self._resolve_name(item)
            is_linear = item_reference.get("linear") != "no"
            if not is_linear and name not in self._entry_names:
                continue
            if "html" not in item.get("media-type", "html"):
                warning_counts[IMAGE_WARNING] += 1
                continue
            is_contents_page = name in contents_names or _has_property(item, "nav")
            blocks = remove_printed_contents(self._read_page(name), is_contents_page)
            if is_linear:
                pages[name] = blocks
                char_count += sum(len(block.text) for block in blocks)
            elif blocks:
                warning_counts[NON_LINEAR_WARNING] += 1
            if char_count > MAX_TEXT_CHARS:
                raise UnusableFileError(self._path, f"it has more than {MAX_TEXT_CHARS:,} characters")
        return pages

    def _read_page(self, name: str) -> list[TextBlock]:
        if name in self._encrypted_names:
            raise UnusableFileError(self._path, "it is locked with DRM")
        tree = self._read_html(name)
        rules = []
        for link in tree.css("link[rel='stylesheet' i]"):
            sheet_name, _ = resolve_link(name, get_attribute(link, "href"))
            if sheet_name in self._entry_names and get_attribute(link, "media") in ("", "all", "screen"):
                rules += self._read_style_sheet(sheet_name)
        return self._html_reader.read_page(tree, name, rules)

    def _read_style_sheet(self, name: str) -> list[StyleRule]:
        if name not in self._style_sheets:
            self._style_sheets[name] = parse_style_sheet(self._read_entry(name).decode("utf-8-sig", "replace"))
        return self._style_sheets[name]

    def _read_contents(self) -> list[ContentsEntry]:
        """Return the entries of the navigation document, or else of the NCX file."""
        items = self._items.values()
        navigation_names = [self._resolve_name(item) for item in items if _has_property(item, "nav")]
        ncx_names = [self._resolve_name(item) for item in items if item.get("media-type") == NCX_MEDIA_TYPE]
        for name in navigation_names:
            if name in self._entry_names and (entries := parse_navigation_document(self._read_html(name), name)):
                return entries
        try:
            return parse_ncx(self._read_xml(ncx_names[0]), ncx_names[0]) if ncx_names else []
        except (KeyError, ElementTree.ParseError):
            self._html_reader.warning_counts[DAMAGED_CONTENTS_WARNING] += 1
            return []

    def _list_authors(self) -> list[str]:
        """List the creators who are authors, or all of them if none is."""
        creators = self._package.findall(".//{*}metadata//{*}creator")
        roles: dict[str, list[str]] = {}
        for meta in self._package.iterfind(".//{*}meta[@property='role']"):
            roles.setdefault(meta.get("refines", "").removeprefix("#"), []).append(_get_element_text(meta))
        authors = [
            creator
            for creator in creators
            if "aut" in roles.get(creator.get("id", ""), [creator.get(ROLE_ATTRIBUTE, "aut")])
        ]
        return list(filter(None, map(_get_element_text, authors or creators)))

    def _read_cover(self) -> bytes | None:
        """Return the cover if it is a JPEG or PNG file of up to MAX_COVER_BYTES."""
        cover_ids = {meta.get("content") for meta in self._package.iterfind(".//{*}meta[@name='cover']")}
        for item_id, item in self._items.items():
            if item_id not in cover_ids and not _has_property(item, "cover-image"):
                continue
            name = self._resolve_name(item)
            if name in self._entry_names and self._archive.getinfo(name).file_size <= MAX_COVER_BYTES:
                content = self._archive.read(name)
                return content if content.startswith(COVER_SIGNATURES) else None
        return None

    def _list_encrypted_names(self) -> set[str]:
        if ENCRYPTION_PATH not in self._entry_names:
            return set()
        references = self._read_xml(ENCRYPTION_PATH).iterfind(".//{*}CipherReference")
        return {unquote(reference.get("URI", "")) for reference in references}

    def _resolve_name(self, element: ElementTree.Element) -> str:
        name, _ = resolve_link(self._package_name, element.get("href", ""))
        return name

    def _read_html(self, name: str) -> LexborHTMLParser:
        return parse_html(self._read_markup(name))

    def _read_xml(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._read_markup(name).lstrip())

    def _read_markup(self, name: str) -> str:
        content = self._read_entry(name)
        encoding = any_specified_encoding(content, ENCODING_DECLARATION_BYTES)
        # As in a browser, a declaration of Latin-1 means Windows-1252.
        return decode_text(content, f"{name} in {self._path}", "cp1252" if encoding == "latin_1" else encoding)

    def _read_entry(self, name: str) -> bytes:
        self._remaining_bytes -= self._archive.getinfo(name).file_size
        if self._remaining_bytes < 0:
            raise UnusableFileError(self._path, f"its pages hold more than {MAX_EPUB_BYTES // 2**20} MB")
        return self._archive.read(name)


def _has_property(item: ElementTree.Element, name: str) -> bool:
    return name in item.get("properties", "").split()


def _get_element_text(element: ElementTree.Element) -> str:
    return clean_text(" ".join((element.text or "").split()))
