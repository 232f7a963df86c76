"""Reads the tutorial and the manual's pages as lists of notebook cells."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import jupytext
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from . import prose

BOXES = ("exercise", "remember", "aside")
RUNNING = ("needs-gpu", "needs-triton", "no-run", "slow")
TAGS = {*BOXES, *RUNNING, "actions", "answer", "hide", "hide-input"}


@dataclass
class Page:
    path: str  # of its Markdown file, within the site
    cells: list[NotebookNode] = field(default_factory=list)
    name: str = ""  # in the sidebar
    number: int | None = None  # of a chapter; the home page is 0

    @property
    def headings(self) -> list[str]:
        texts = [cell.source for cell in self.cells if cell.cell_type == "markdown"]
        return [title for text in texts for title in prose.find(prose.HEADING, "title", text)]


def tags(cell: NotebookNode) -> set[str]:
    return set(cell.metadata.get("tags", ()))


def read_tutorial(path: Path) -> list[NotebookNode]:
    return list(jupytext.read(path, fmt="py:percent").cells)


def read_manual_page(path: Path) -> list[NotebookNode]:
    """Each unindented python block is a code cell, tagged with the rest of its info string."""
    text, start, cells = path.read_text(encoding="utf-8"), 0, []
    for block in re.finditer(prose.FENCE, text, re.MULTILINE):
        language, *block_tags = block["info"].split() or [""]
        if language == "python" and not block[0].startswith(" "):
            cells.append(new_markdown_cell(text[start : block.start()].strip()))
            cells.append(new_code_cell(block["body"].rstrip(), metadata={"tags": block_tags}))
            start = block.end()
    return [*cells, new_markdown_cell(text[start:].strip())]


def split_chapters(cells: list[NotebookNode]) -> list[Page]:
    """A page for each cell that starts with an H1. Cells before the first join the home page."""
    pages = [Page("index.md", number=0)]
    exercises = 0
    for cell in cells:
        title = cell.cell_type == "markdown" and re.match(r"# +(.+)", cell.source)
        if title:
            if pages[-1].name:
                path = cell.metadata.get("page", prose.slug(title[1])) + ".md"
                pages.append(Page(path, number=len(pages)))
                exercises = 0
            pages[-1].name = cell.metadata.get("nav", title[1])
        if "exercise" in tags(cell):
            exercises += 1
            cell.metadata["label"] = f"Exercise {pages[-1].number}.{exercises}"
        elif "remember" in tags(cell):
            cell.metadata["label"] = "What to remember"
        pages[-1].cells.append(cell)
    return pages
