"""The API page's `::: name` lines: where each name is defined, and how a notebook shows it."""

import posixpath
import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import griffe

from . import prose
from .address import MANUAL

ENTRY = r"^::: +(?P<name>[\w.]+)(\n {2}.*)*"  # with any options below it


def with_source_links(text: str, root: Path) -> str:
    """For the site, on which mkdocstrings fills in the entries."""

    def link(entry: re.Match[str]) -> str:
        target = _target(_find(root, entry["name"]), root)
        return f"[source]({target})\n{{ .to-source data-search-exclude }}\n\n{entry[0]}"

    return prose.substitute(ENTRY, link, text)


def filled_in(text: str, root: Path) -> str:
    """For a notebook: each entry as its signatures and docstrings."""

    def fill(entry: re.Match[str]) -> str:
        found = _find(root, entry["name"])
        members = found.members.values() if found.is_class else []
        public = [m for m in members if m.is_public and not m.is_alias and m.is_function]
        code = "\n\n".join(map(_opening, [found, *public]))
        title = entry["name"].rpartition(".")[2]
        return (
            f"### `{title}`\n\n[source]({_target(found, root)})\n\n{prose.fenced(code, 'python')}"
        )

    return prose.substitute(ENTRY, fill, text)


@cache
def _package(root: Path, name: str) -> Any:
    return griffe.load(name, search_paths=[root / "kernels"], allow_inspection=False)


def _find(root: Path, name: str) -> Any:
    package, _, inside = name.partition(".")
    try:
        found = _package(root, package)[inside]
        return found.final_target if found.is_alias else found
    except (ImportError, KeyError, griffe.AliasResolutionError) as error:
        raise ValueError(f"the entry '::: {name}' names nothing in kernels/") from error


def _target(found: Any, root: Path) -> str:
    path = posixpath.relpath(found.filepath.relative_to(root.resolve()).as_posix(), MANUAL)
    name = found.path.removeprefix(f"{found.module.path}.")
    return f"{path}#{name}" if found.is_function or found.is_class else path


def _opening(found: Any) -> str:
    """A definition as far as the end of its docstring."""
    first = 1 if found.is_module else found.lineno
    last = found.docstring.endlineno if found.docstring else first
    return textwrap.dedent("\n".join(found.module.lines[first - 1 : last]))
