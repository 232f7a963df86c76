"""From a checkout to the files of the site."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from . import sources
from .address import MANUAL, NOTEBOOK, TUTORIAL, Address
from .documents import TAGS, Page, read_manual_page, read_tutorial, split_chapters, tags
from .execution import execute, lacks_triton
from .links import Links
from .notebook import write_notebook
from .pages import PageWriter


@dataclass
class Site:
    files: dict[str, str | bytes] = field(default_factory=dict)  # path: content
    chapters: list[dict[str, str]] = field(default_factory=list)  # [{name: path}], in order
    problems: list[str] = field(default_factory=list)  # any of these makes it unfit to publish
    notices: list[str] = field(default_factory=list)


def render(root: Path, address: Address, run_only: Collection[str] | None = None) -> Site:
    """Executes the tutorial and the manual, and returns their pages, the source and the notebook.

    For a quick draft, run_only names the files to execute, such as "kernels.md".
    """
    site = Site()
    manual = [
        Page(path.name, read_manual_page(path)) for path in sorted(root.glob(f"{MANUAL}/*.md"))
    ]
    tutorial = read_tutorial(root / TUTORIAL)
    documents = {TUTORIAL: tutorial} | {f"{MANUAL}/{page.path}": page.cells for page in manual}
    for document, cells in documents.items():
        if unknown := sorted({tag for cell in cells for tag in tags(cell)} - TAGS):
            site.problems.append(f"{document}: expected tags from {sorted(TAGS)}, got {unknown}")
        if run_only is None or Path(document).name in run_only:
            site.problems += [f"{document}: {failure}" for failure in execute(cells, root)]
        if skipped := sum(map(lacks_triton, cells)):
            site.notices.append(f"Triton is not installed: skipped {skipped} cell(s) of {document}")

    chapters = split_chapters(tutorial)
    links = Links(root, chapters, manual, sources.published(root))
    site.files = sources.pages(root, links.published)
    notes = {
        path: Page(sources.site_path(path), read_manual_page(root / path))
        for path in links.published
        if path.endswith(".md")
    }
    for document, page in [
        *((TUTORIAL, page) for page in chapters),
        *((f"{MANUAL}/{page.path}", page) for page in manual),
        *notes.items(),
    ]:
        writer = PageWriter(page, document, links, address)
        if page.path in site.files:
            writer.problems.append(f"two pages are called {page.path}")
        site.files[page.path] = writer.write()
        site.problems += [f"{document}: {problem}" for problem in writer.problems]
    site.files[NOTEBOOK] = write_notebook(links, address)
    site.chapters = [
        {f"{page.number}. {page.name}" if page.number else page.name: page.path}
        for page in chapters
    ]
    return site
