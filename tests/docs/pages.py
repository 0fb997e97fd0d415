"""The manual's pages, and their parts."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]


def tokens(page):
    return MarkdownIt("js-default", {"html": True}).parse(page.read_text("utf-8"))


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def snippets(page):
    """Each fenced block's language and text."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def links(page):
    targets = (token.attrGet("href") or token.attrGet("src") for token in inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    parsed = tokens(page)
    titles = (parsed[n + 1].content for n, each in enumerate(parsed) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands(page, start):
    """The words of each command that starts so, in a block or within a sentence."""
    blocks = "".join(text for language, text in snippets(page) if language == "sh")
    lines = [token.content for token in inline(page) if token.type == "code_inline"]
    lines += blocks.replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]
