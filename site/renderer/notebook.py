"""Writes the tutorial as a notebook that stands alone, in Jupyter and in Colab.

It carries the manual too, as more notebooks, so that its links have results to lead to even where
no site is published.
"""

import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from . import prose, reference
from .address import MANUAL, NOTEBOOK, TUTORIAL, Address
from .archive import unpacking_cell
from .documents import BOXES, Page, tags
from .links import Links, locate
from .notebook_code import code_cell, fold

COLAB_BADGE = "https://colab.research.google.com/assets/colab-badge.svg"
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
    "accelerator": "GPU",
    "colab": {"gpuType": "T4", "toc_visible": True},
}
MANUAL_SET_UP = """\
# @title Set-up: run this first, and again after a restart
import sys

sys.path.append("../..")
import notebook_session

set_up = notebook_session.start()"""


def write_notebook(links: Links, address: Address) -> str:
    # Some tests and benchmarks read their kernels from the tutorial's source.
    files = {path: (links.root / path).read_bytes() for path in [*links.published, TUTORIAL]}
    for path in (path for path in links.published if path.endswith(".md")):
        link = partial(_CellWriter(links, address, path).link, page=Page(path))
        files[path] = prose.relink(files[path].decode(), link).encode()
    for page in links.manual:
        writer = _CellWriter(links, address, f"{MANUAL}/{page.path}")
        files[_as_notebook(writer.document)] = writer.notebook([page], MANUAL_SET_UP).encode()
    unpack, folder = unpacking_cell(files)
    return _CellWriter(links, address, TUTORIAL, folder).notebook(links.chapters, unpack)


@dataclass
class _CellWriter:
    links: Links
    address: Address
    document: str  # the path of the file that it comes from
    folder: str = ""  # where the tutorial unpacks its files; the other documents are in there

    def notebook(self, pages: list[Page], set_up: str) -> str:
        cells = [self._cell(cell, page) for page in pages for cell in page.cells if cell.source]
        if first := next((cell for cell in cells if cell.cell_type == "code"), None):
            cells.insert(cells.index(first), fold(new_code_cell(set_up)))
        for index, cell in enumerate(cells):
            cell.id = f"cell-{index}"
        notebook = new_notebook(cells=cells, metadata=METADATA)
        nbformat.validate(notebook)
        return str(nbformat.writes(notebook))

    def _cell(self, cell: NotebookNode, page: Page) -> NotebookNode:
        if cell.cell_type != "code":
            return self._prose(cell, page)
        if "no-run" in tags(cell):
            return new_markdown_cell(prose.fenced(cell.source, "python"))
        return code_cell(cell)

    def _prose(self, cell: NotebookNode, page: Page) -> NotebookNode:
        if "actions" in tags(cell):
            return new_markdown_cell(self._actions())
        text = prose.braced_colours(cell.source)
        with suppress(ValueError):  # the page's writer has reported it
            text = reference.filled_in(text, self.links.root)
        text = prose.relink(text, partial(self.link, page=page))
        # Colab gives headings no anchors of their own.
        text = prose.substitute(
            prose.HEADING,
            lambda found: f'<a name="{_anchor(found["title"])}"></a>\n\n{found[0]}',
            text,
        )
        if label := cell.metadata.get("label"):
            text = f"**{label}**\n\n{text}"
        if "answer" in tags(cell):
            text = f"<details>\n<summary><b>Answer</b></summary>\n\n{text}\n\n</details>"
        elif tags(cell) & set(BOXES) and "$$" not in text:  # MathJax would typeset a quote's ">"
            text = re.sub(r"^", "> ", text, flags=re.MULTILINE)
        return new_markdown_cell(text)

    def link(self, target: str, page: Page) -> str:
        path, anchor = locate(target, self.document)
        if path == self.document:
            return "#" + _heading(anchor, [page, *self.links.chapters])
        try:
            in_site = self.links.resolve(target, self.document, page)
        except ValueError:
            return target  # the page's writer has reported it
        if self.address.site:
            return self.address.site.rstrip("/") + "/" + re.sub(r"\.md(?=#|$)", ".html", in_site)

        if path in (TUTORIAL, NOTEBOOK):
            path, anchor = f"../{NOTEBOOK}", _heading(anchor, self.links.chapters)
        elif posixpath.dirname(path) == MANUAL:
            pages = [each for each in self.links.manual if path == f"{MANUAL}/{each.path}"]
            # An entry of the API page is known to the site by its whole dotted name.
            anchor = _heading(anchor, pages) or anchor.rpartition(".")[2]
            path = _as_notebook(path)
        elif anchor and path.endswith(".py"):
            anchor = f"line={self.links.line(path, anchor) - 1}"  # RFC 5147 counts from 0
        up = self.folder + "/" if self.folder else "../" * self.document.count("/")
        return up + path + (f"#{anchor}" if anchor else "")

    def _actions(self) -> str:
        address = self.address
        badge = f"[![Open in Colab]({COLAB_BADGE})]({address.colab})\n\n" if address.colab else ""
        online = f", or [online]({address.site})" if address.site else ""
        where = "" if address.repository else " in a clone of the repository"
        files = (
            ""
            if address.site
            else " From then on, links to the code and the manual open the files in that folder "
            "(in Colab, open them from *Files*)."
        )
        return (
            f"{badge}- **Read** on{online}.\n"
            "- **Run** it with *Run all*. On a GPU the kernels are compiled; on a CPU they run in "
            "Triton's interpreter. A chart gets its controls when its cell is run. "
            f"The notebook unpacks what it needs into `{self.folder}/`."
            f"{files}\n"
            f"- **Install** the kernels for your own work with `{address.install}`{where}."
        )


def _as_notebook(path: str) -> str:
    return path.removesuffix(".md") + ".ipynb"


def _heading(slug: str, pages: list[Page]) -> str:
    """Jupyter's anchor for the first heading to which the site gives this one."""
    titles = (title for page in pages for title in page.headings)
    return next((_anchor(title) for title in titles if prose.slug(title) == slug), "")


def _anchor(heading: str) -> str:
    """The anchor that Jupyter gives this heading."""
    return quote(re.sub("[`*]", "", heading).replace(" ", "-"), safe="?,:;'")
