"""Links are written as paths in the repository. This finds where they lead in the site."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from . import prose, sources
from .address import MANUAL, NOTEBOOK, TUTORIAL
from .documents import Page


def locate(target: str, document: str) -> tuple[str, str]:
    """The path from the repository's root, and the anchor, of a link in this document."""
    path, _, anchor = target.partition("#")
    if not path:
        return document, anchor
    return posixpath.normpath(posixpath.join(posixpath.dirname(document), path)), anchor


@dataclass
class Links:
    root: Path
    chapters: list[Page]
    manual: list[Page]
    published: list[str]

    def resolve(self, target: str, document: str, page: Page) -> str:
        """The site's path#anchor for a link. mkdocs checks the anchors of the manual's pages."""
        path, anchor = locate(target, document)
        suffix = f"#{anchor}" if anchor else ""
        if path == TUTORIAL:
            return self._heading(anchor, page) if anchor else "index.md"
        if path == NOTEBOOK:
            return NOTEBOOK
        if path in (f"{MANUAL}/{manual_page.path}" for manual_page in self.manual):
            return posixpath.basename(path) + suffix
        if path in self.published:
            if anchor and not path.endswith(".md"):
                suffix = f"#{sources.line_anchor(self.line(path, anchor))}"
            return sources.site_path(path) + suffix
        if f"{path}/README.md" in self.published:
            return sources.site_path(f"{path}/README.md")
        if path in map(posixpath.dirname, self.published):
            return f"{sources.INDEX}#{prose.slug(path)}"
        if any(published.startswith(f"{path}/") for published in self.published):
            return sources.INDEX
        raise ValueError(f"the link {target!r} leads to no page or published file")

    def _heading(self, anchor: str, page: Page) -> str:
        found = [each for each in self.chapters if anchor in map(prose.slug, each.headings)]
        if page in found:
            found = [page]
        if len(found) != 1:
            raise ValueError(f"the link '#{anchor}' matches a heading in {len(found)} chapters")
        is_title = anchor == prose.slug(found[0].headings[0])
        return found[0].path if is_title else f"{found[0].path}#{anchor}"

    def line(self, path: str, name: str) -> int:
        """Where a published file defines this name."""
        lines = (
            sources.definitions((self.root / path).read_text(encoding="utf-8"))
            if path.endswith(".py")
            else {}
        )
        if name not in lines:
            raise ValueError(f"{path} defines no function or class {name!r}")
        return lines[name]
