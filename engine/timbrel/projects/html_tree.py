"""Parses HTML or XHTML into a tree, and resolves the CSS properties that affect how it is read."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import tinycss2  # type: ignore[import-untyped]
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from timbrel.errors import Refused

MAX_HTML_DEPTH = 1000  # the parser's time is quadratic in the depth
VOID_TAGS = frozenset("area base br col embed hr img input link meta param source track wbr".split())
OPTIONAL_END_TAGS = frozenset("p li dt dd tr td th tbody thead tfoot option rt rp".split())
TAG_PATTERN = re.compile(r"""<(?P<slash>/?)(?P<name>[A-Za-z][\w:.-]*+)(?:"[^"<]*"|'[^'<]*'|[^<>])*+>""")
CDATA_PATTERN = re.compile(r"<!\[CDATA\[((?:(?!<!\[CDATA\[).)*?)\]\]>", re.DOTALL)
STYLE_PROPERTIES = frozenset(["display", "visibility", "vertical-align", "list-style", "list-style-type"])


@dataclass(frozen=True)
class StyleRule:
    """A CSS selector, and its declarations of STYLE_PROPERTIES."""

    selector: str
    declarations: dict[str, str]


def parse_html(markup: str) -> LexborHTMLParser:
    """Parse `markup`, which may use XML's empty-element tags. Raises `Refused` if it is nested too deeply."""
    open_counts = Counter[str]()
    depth = 0

    def expand_tag(match: re.Match[str]) -> str:
        nonlocal depth
        name = match["name"].lower()
        if name in VOID_TAGS:
            return match[0]
        if match[0].endswith("/>"):  # in HTML, `<title/>` would take in the rest of the page
            return f"{match[0][:-2]}></{name}>"
        if name not in OPTIONAL_END_TAGS and (open_counts[name] or not match["slash"]):
            step = -1 if match["slash"] else 1
            open_counts[name] += step
            depth += step
        if depth > MAX_HTML_DEPTH:
            raise Refused(f"its HTML elements are nested more than {MAX_HTML_DEPTH:,} levels deep.")
        return match[0]

    markup = CDATA_PATTERN.sub(lambda match: html.escape(match[1], quote=False), markup)
    return LexborHTMLParser(TAG_PATTERN.sub(expand_tag, markup))


def parse_style_sheet(css: str) -> list[StyleRule]:
    """Return the unconditional rules of `css` that set any of STYLE_PROPERTIES."""
    rules = []
    for rule in tinycss2.parse_stylesheet(css, skip_comments=True):
        if rule.type == "qualified-rule" and (declarations := _parse_declarations(rule.content)):
            for selector in tinycss2.serialize(rule.prelude).split(","):
                rules.append(StyleRule(selector.strip(), declarations))
    return rules


def compute_styles(tree: LexborHTMLParser, linked_rules: Iterable[StyleRule]) -> dict[int, dict[str, str]]:
    """Return the declarations that apply to each element, by its `mem_id`."""
    rules = [*linked_rules, *(rule for node in tree.css("style") for rule in parse_style_sheet(node.text()))]
    styles = defaultdict[int, dict[str, str]](dict)
    for rule in sorted(rules, key=_compute_specificity):
        try:
            nodes = tree.css(rule.selector)
        except SelectolaxError:  # a pseudo-element or a namespace, which a browser may ignore too
            continue
        for node in nodes:
            styles[node.mem_id].update(rule.declarations)
    for node in tree.css("[style]"):
        styles[node.mem_id].update(_parse_declarations(get_attribute(node, "style")))
    return dict(styles)


def get_attribute(node: LexborNode, name: str) -> str:
    return node.attributes.get(name) or ""


def get_text(node: LexborNode) -> str:
    """Return the text in `node`, with its whitespace collapsed."""
    return " ".join(node.text().split())


def iter_ancestors(node: LexborNode) -> Iterator[LexborNode]:
    parent = node.parent
    while parent is not None and parent.is_element_node:
        yield parent
        parent = parent.parent


def _parse_declarations(content: str | list[Any]) -> dict[str, str]:
    declarations = {}
    for declaration in tinycss2.parse_blocks_contents(content, skip_comments=True):
        if declaration.type == "declaration" and declaration.lower_name in STYLE_PROPERTIES:
            name = declaration.lower_name.removesuffix("-type")
            declarations[name] = tinycss2.serialize(declaration.value).strip().lower()
    return declarations


def _compute_specificity(rule: StyleRule) -> tuple[int, int, int]:
    """Approximate the counts of ids, classes and combinators in the selector."""
    selector = rule.selector
    return selector.count("#"), sum(map(selector.count, ".[:")), len(selector.split())
