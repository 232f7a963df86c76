"""What the published notebook holds, before anything runs it."""

import base64
import html
import io
import re
import subprocess
import zipfile
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest
from browsing import serve
from built_site import NOTEBOOK

from renderer import prose
from renderer.session import GUARD

HERE = Path(__file__).parent
# Each as it comes. Above all, MathJax 2 is without the extension that changes \color.
MATHJAX = {
    "mathjax2/MathJax.js?config=TeX-AMS_SVG": "new Promise(done => MathJax.Hub.Queue(done))",
    "mathjax3/es5/tex-svg.js": "MathJax.startup.promise.then(() => {})",
}
# For each formula: whether it was typeset without an error, and the colour of each of its glyphs.
TYPESET = """() => [...document.querySelectorAll(".formula")].map((formula) => {
    const errors = "[data-mjx-error], .noError, .MathJax_Error, .merror, [fill=red]";
    const glyphs = [...formula.querySelectorAll("svg use")];
    const colours = glyphs.map((glyph) => getComputedStyle(glyph).fill);
    return { sound: glyphs.length > 0 && !formula.querySelector(errors), colours };
})"""


def cells(path):
    return nbformat.read(path, as_version=4).cells


def markdown(path):
    """The prose, and the captions and tables that cells displayed."""
    if path.suffix == ".md":
        return [path.read_text(encoding="utf-8")]
    texts = [cell.source for cell in cells(path) if cell.cell_type == "markdown"]
    return texts + [bundle["text/markdown"] for bundle in shown(path) if "text/markdown" in bundle]


def shown(path):
    return [output.get("data", {}) for cell in cells(path) for output in cell.get("outputs", [])]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """A copy of the notebook, and the notebooks and Markdown that it unpacks beside itself."""
    copy = tmp_path_factory.mktemp("unpacked") / NOTEBOOK.name
    copy.write_bytes(NOTEBOOK.read_bytes())
    set_up = next(cell.source for cell in cells(copy) if cell.cell_type == "code")
    folder, archive = re.search(r'_unpack\("(.*?)", """(.*)"""\)', set_up, re.DOTALL).groups()
    zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).extractall(copy.parent / folder)
    return [path for path in copy.parent.rglob("*") if path.suffix in (".ipynb", ".md")]


def test_every_link_leads_to_a_file_and_a_place_in_it(documents):
    def check(target):
        name, _, anchor = target.partition("#")
        path = document.parent / name if name else document
        assert path.exists(), f"{document.name}: {target}"
        if anchor and path.suffix == ".py":
            line = path.read_text().splitlines()[int(anchor.removeprefix("line="))]
            assert line.split()[0] in ("def", "class"), f"{document.name}: {target}"
        elif anchor:
            assert unquote(f'<a name="{anchor}">') in unquote(texts[path.resolve()]), target
        return target

    texts = {document.resolve(): "\n\n".join(markdown(document)) for document in documents}
    for document in documents:
        prose.relink(texts[document.resolve()], check)


def test_the_manual_comes_with_its_results(documents):
    manual = {path.stem: path for path in documents}
    assert any("<img" in bundle.get("text/html", "") for bundle in shown(manual["benchmarks"]))
    assert "def selective_scan(" in "".join(markdown(manual["api"]))


def test_every_cell_after_set_up_opens_with_the_guard(documents):
    for notebook in (path for path in documents if path.suffix == ".ipynb"):
        for cell in [cell for cell in cells(notebook) if cell.cell_type == "code"][1:]:
            assert GUARD in cell.source.splitlines()[:2]


def test_the_prose_has_no_site_syntax(documents):
    site_syntax = re.compile(r'^(!!!|\?\?\?|:::|===) |\{\{|\{ ?[.#:][a-z]|markdown="|\[\^', re.M)
    for text in (text for document in documents for text in markdown(document)):
        outside_code_and_maths = re.sub(f"{prose.CODE}|{prose.MATHS}", "", text, flags=re.M)
        assert not site_syntax.search(outside_code_and_maths), text


@pytest.fixture(scope="module")
def misread(browser, tmp_path_factory):
    """Finds the formulas that either MathJax fails on, or that the two colour differently."""
    install = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--loglevel", "error"]
    subprocess.run(install, cwd=HERE, check=True)
    folder = tmp_path_factory.mktemp("maths")
    (folder / "lib").symlink_to(HERE / "node_modules")

    def typeset(formulas, script):
        body = "".join(f'<p class="formula">\\[{html.escape(tex)}\\]</p>' for tex in formulas)
        page_text = f'<meta charset="utf-8">{body}<script src="lib/{script}"></script>'
        (folder / "index.html").write_text(page_text, encoding="utf-8")
        with serve(folder) as server, browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            page.evaluate(MATHJAX[script])
            return page.evaluate(TYPESET)

    def painted(result):  # the two build long brackets from different numbers of black pieces
        return [colour for colour in sorted(result["colours"]) if colour != "rgb(0, 0, 0)"]

    return lambda formulas: [
        tex
        for tex, two, three in zip(formulas, *(typeset(formulas, s) for s in MATHJAX), strict=True)
        if not (two["sound"] and three["sound"] and painted(two) == painted(three))
    ]


def test_mathjax_2_and_3_read_every_formula_alike(documents, misread):
    texts = [text for document in documents for text in markdown(document)]
    found = (tex for text in texts for tex in prose.find(f"(?P<tex>{prose.MATHS})", "tex", text))
    formulas = sorted({tex.strip("$") for tex in found})
    assert len(formulas) > 100
    assert misread(formulas) == []


def test_a_misread_formula_is_noticed(misread):
    bad = [r"{\color{#d98e00} a b}", r"{\color{#009e73} \frac{a}{b}}", r"\unknown x", "x^"]
    assert misread([*bad, r"{\color{#d98e00}{a b}}"]) == bad
