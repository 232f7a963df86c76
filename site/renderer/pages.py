"""Writes one page's executed cells as the site's Markdown."""

from dataclasses import dataclass, field
from itertools import groupby

from nbformat import NotebookNode

from . import outputs, prose, reference, sources
from .address import NOTEBOOK, Address
from .documents import BOXES, Page, tags
from .execution import lacks_triton
from .links import Links

NO_TRITON = "This cell needs Triton, which was not installed where the site was built."
NO_GPU = f"This cell needs a GPU. Run [the notebook]({NOTEBOOK}) on one to see its output."


@dataclass
class PageWriter:
    page: Page
    document: str  # the path of the file that it comes from
    links: Links
    address: Address
    problems: list[str] = field(default_factory=list)
    figures: int = 0

    def write(self) -> str:
        # One who searches is mostly looking something up, which is what the manual is for.
        in_manual = self.page.number is None
        settings = "search:\n  boost: 3" if in_manual else f"chapter: {self.page.number}"
        parts = [f"---\n{settings}\n---"]
        for is_answer, cells in groupby(self.page.cells, lambda cell: "answer" in tags(cell)):
            text = "\n\n".join(filter(None, map(self._cell, cells)))
            if is_answer:
                text = _wrap("details", "answer", f"<summary>Answer</summary>\n\n{text}")
            parts.append(text)
        return "\n\n".join(parts) + "\n"

    def _cell(self, cell: NotebookNode) -> str:
        if "hide" in tags(cell):
            return ""
        if "actions" in tags(cell):
            return self._actions()
        return self._code(cell) if cell.cell_type == "code" else self._prose(cell)

    def _prose(self, cell: NotebookNode) -> str:
        try:
            text = reference.with_source_links(cell.source, self.links.root)
        except ValueError as error:
            self.problems.append(str(error))
            return ""
        text = prose.relink(text, self._link)
        if label := cell.metadata.get("label"):
            text = f'<p class="label">{label}</p>\n\n{text}'
        boxes = [box for box in BOXES if box in tags(cell)]
        return _wrap("div", f"box {boxes[0]}", text) if boxes else text

    def _code(self, cell: NotebookNode) -> str:
        parts = [] if "hide-input" in tags(cell) else [outputs.code(cell.source)]
        if lacks_triton(cell):
            parts.append(_wrap("div", "skipped", NO_TRITON))
        elif "needs-gpu" in tags(cell):
            parts.append(_wrap("div", "skipped", NO_GPU))
        for output in cell.outputs:
            try:
                if "answer" in tags(cell) and outputs.description(output).get("kind") == "chart":
                    raise ValueError(
                        "a notebook cannot fold a chart away, so no answer may draw one"
                    )
                parts.append(self._output(output))
            except ValueError as error:
                self.problems.append(f"the cell that starts {cell.source[:60]!r}: {error}")
        return "\n\n".join(filter(None, parts))

    def _output(self, output: NotebookNode) -> str:
        described = outputs.description(output)
        match described.get("kind"):
            case None:
                return outputs.plain(output)
            case "skip":
                return ""
            case "source":
                line = sources.line_anchor(described["line"])
                return outputs.listing(described, f"{sources.site_path(described['path'])}#{line}")
            case "chart" | "diagram":
                self.figures += 1
                label = f"Figure {self.page.number}.{self.figures}." if self.page.number else ""
                return outputs.figure(described, label)
            case kind:
                raise ValueError(f"an output is of the unknown kind {kind!r}")

    def _link(self, target: str) -> str:
        try:
            in_site = self.links.resolve(target, self.document, self.page)
            return "../" * self.page.path.count("/") + in_site
        except ValueError as error:
            self.problems.append(str(error))
            return "#"

    def _actions(self) -> str:
        """Read, run and install."""
        _title, *sections = self.page.headings
        start = prose.slug(sections[0]) if sections else ""
        download = f"[Download the notebook]({NOTEBOOK}){{ download={NOTEBOOK} }}"
        colab = f"[Open in Colab]({self.address.colab}){{ .colab }} " if self.address.colab else ""
        where = "" if self.address.repository else " in a clone"
        cards = {
            "Read": f"[Start the tutorial](#{start})",
            "Run": colab + download,
            "Install": f"[`{self.address.install}`](building.md#install){where}",
        }
        text = "\n".join(f"- **{title}** {body}" for title, body in cards.items())
        return _wrap("div", "actions", text)


def _wrap(element: str, classes: str, text: str) -> str:
    return f'<{element} class="{classes}" markdown="1">\n\n{text}\n\n</{element}>'
