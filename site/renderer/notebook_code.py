"""A code cell as a notebook holds it: guarded, folded, and with the outputs of the build."""

import base64
from copy import deepcopy
from html import escape
from typing import Any

import vl_convert
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_output

from . import outputs, session
from .documents import tags

VEGA_LITE = "application/vnd.vegalite.v5+json"


def code_cell(cell: NotebookNode) -> NotebookNode:
    shown = [deepcopy(output) for output in cell.outputs if output.get("name") != "stderr"]
    for output in shown:
        bundle = output.get("data", {})
        described = bundle.pop(outputs.MIME, {})
        if VEGA_LITE in bundle:
            bundle["text/html"] = _still(bundle.pop(VEGA_LITE), described.get("alt", ""))
        if "execution_count" in output:
            output.execution_count = None
    if "hide" in tags(cell):
        shown = []  # what set-up prints is about the machine that built the site, not the reader's
    elif "answer" in tags(cell) and shown:
        contents = (output.get("data") or output.get("text", "") for output in shown)
        shown = [new_output("display_data", session.folded(contents))]

    written = new_code_cell(f"{session.GUARD}\n\n{cell.source}", outputs=shown)
    if tags(cell):
        written.metadata.tags = sorted(tags(cell))
    if title := _folded_title(cell):
        written.source = f"{title}\n{written.source}"
        fold(written)
    return written


def fold(cell: NotebookNode) -> NotebookNode:
    cell.metadata.update(cellView="form", jupyter={"source_hidden": True})  # Colab, Jupyter
    return cell


def _still(spec: dict[str, Any], alt: str) -> str:
    """A chart as a picture: Jupyter runs no Vega, and shows no bare SVG, that it did not make."""
    svg = base64.b64encode(vl_convert.vegalite_to_svg(spec).encode()).decode()
    return f'<img src="data:image/svg+xml;base64,{svg}" alt="{escape(alt)}">'


def _folded_title(cell: NotebookNode) -> str:
    """The line that stands in for a cell's code while it is folded; empty if it is to be shown."""
    if "answer" in tags(cell):
        return session.ANSWER
    if "hide" in tags(cell):
        return "# @title Needed below"
    if "hide-input" not in tags(cell):
        return ""
    kinds = {outputs.description(output).get("kind") for output in cell.outputs}
    title = "From the package" if "source" in kinds else "Figure" if any(kinds) else "Result"
    return f"# @title {title}"
