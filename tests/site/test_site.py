"""The renderer and the strict build, on a small project. tests/built checks the real site."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mkdocs", reason="needs the site's tools")

from renderer import Address, assets, execution, outputs, prose, render  # noqa: E402

ROOT = Path(__file__).parents[2]
PUBLISHED = Address("https://github.com/owner/name", "https://example.org/name/")
MODULE = '"""Doubles | things."""\n\n\ndef double(x):\n    return 2 * x\n'
TUTORIAL = """
# %% [markdown] nav="Start"
# # Home
#
# See [the details](#the-details), [double](kernels/toy.py#double), [more](site/pages/more.md).

# %% [markdown] tags=["actions"]
# Replaced.

# %% tags=["hide"]
from IPython.display import display
from toy import double

n = double(21)
print("secret")

# %% [markdown] page="second"
# # A second chapter
#
# It is {{ n / 8:.1f }}, or $x^{{2}} = {{ n }} + a[t](x)$, but not `{{ n }}` or `[a](b)`.
#
# ## The details

# %% tags=["hide-input"]
n = 0
svg = '<?xml?><svg viewBox="0 0 1 1"><style>*{}</style><path fill="#737a84"/></svg>'
spec = {"mark": "point", "data": {"values": [{"x": "</script>"}]}}
for content in ({"kind": "diagram", "svg": svg}, {"kind": "chart", "spec": spec}):
    content |= {"caption": "See $h$.", "alt": 'A "dot"'}
    display({"application/vnd.annotated-mamba+json": content, "text/plain": "a"}, raw=True)

# %% [markdown] tags=["exercise"]
# Why {{ n }}?

# %% [markdown] tags=["answer"]
# Because.

# %% tags=["answer"]
print("```<b>", double(3))

# %% tags=["needs-gpu"]
on_a_gpu = 1 / n
"""
MANUAL_PAGE = """# More

```python
print("defined" if "n" in globals() else "fresh")
m = 5
```

```python no-run
raise SystemExit
```

There are {{ m }}, in [a chapter](../../annotated_mamba.py#a-second-chapter).
"""


def project(root, tutorial, **pages):
    files = {"annotated_mamba.py": tutorial, "kernels/toy.py": MODULE}
    for path, text in (files | {f"site/pages/{n}.md": t for n, t in pages.items()}).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def notebook_cells(site):
    cells = json.loads(site.files["annotated_mamba.ipynb"])["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells]


def notebook_prose(site):
    return "\n".join(c["source"] for c in notebook_cells(site) if c["cell_type"] == "markdown")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    (root / "figures/data").mkdir(parents=True)
    (root / "figures/data/README.md").write_text("# Data\n\nSee [more](../../site/pages/more.md).")
    return project(root, TUTORIAL, more=MANUAL_PAGE, entries="# Entries\n\n::: toy.double")


@pytest.fixture(scope="module")
def site(root):
    return render(root, Address())


def test_each_title_opens_a_page(site):
    assert site.problems == []
    assert site.chapters == [{"Start": "index.md"}, {"1. A second chapter": "second.md"}]


def test_numbers_come_from_the_cells_above(site):
    for text in (site.files["second.md"], notebook_prose(site)):
        assert "It is 5.2, or $x^{{2}} = 42 + a[t](x)$, but not `{{ n }}` or `[a](b)`." in text
        assert "Why 0?" in text


def test_links_lead_inside_the_site(site):
    targets = set(prose.find(prose.LINK, "target", site.files["index.md"]))
    assert targets >= {"second.md#the-details", "source/kernels/toy.py.md#L-4", "more.md"}
    assert re.search('id="L-4".*double', site.files["source/kernels/toy.py.md"])
    assert "Doubles &#124; things." in site.files["source/index.md"]


def test_tags_hide_fold_and_skip(site):
    assert "secret" not in site.files["index.md"]
    page = site.files["second.md"]
    assert "display(" not in page
    assert "Exercise 1.1" in page
    (answer,) = re.findall("<details.*?</details>", page, re.DOTALL)
    assert "Because." in answer
    assert "\n```<b> 6\n````" in answer
    assert "needs a GPU" in page


def test_figures_are_numbered_themed_and_escaped(site):
    page = site.files["second.md"]
    assert re.findall(r"Figure [\d.]+", page) == ["Figure 1.1.", "Figure 1.2."]
    assert 'aria-label="A &quot;dot&quot;"' in page
    assert '<path fill="currentColor"/>' in page
    assert "<style" not in page
    assert page.count("</script>") == 1


def test_a_manual_page_runs_in_its_own_namespace(site):
    assert "\nfresh\n" in site.files["more.md"]
    assert "There are 5, in [a chapter](second.md)." in site.files["more.md"]


def test_the_notebook_has_no_site_syntax(site):
    text = notebook_prose(site)
    assert "[the details](#The-details)" in text
    assert '<a name="The-details">' in text
    assert "<summary><b>Answer</b></summary>\n\nBecause." in text
    assert not re.search(r'markdown="1"|\{ \.|Replaced|colab\.research', text)


def test_a_diff_in_a_string_is_coloured_and_copies_as_it_was():
    source = 'x = edit("""\n@@ kernel\n-a < "b"\n same\n+c\n""")\n-x'
    block = outputs.code(source)
    assert re.findall('class="(g[di])">(.*?)<', html.unescape(block.replace("&lt;", "?"))) == [
        ("gd", '-a ? "b"'),
        ("gi", "+c"),
    ]
    assert html.unescape(re.sub("<.*?>", "", block)).strip() == source


def test_a_colour_takes_its_subject_in_braces():
    before = r"${\color{#111} a_{t} \} {\color{#222} \frac{b}{c}} d} e$ `${\color{red} f}$`"
    after = r"${\color{#111}{a_{t} \} {\color{#222}{\frac{b}{c}}} d}} e$ `${\color{red} f}$`"
    assert prose.braced_colours(before) == after


def test_an_entry_of_the_api_links_to_its_source(site):
    assert "[source](source/kernels/toy.py.md#L-4)" in site.files["entries.md"]


def test_markdown_among_the_source_is_a_page(site):
    page = site.files["source/figures/data/README.md.md"]
    assert "# Data\n\nSee [more](../../../more.md)." in page


def test_the_notebook_looks_after_its_kernel(site, tmp_path):
    unpack, first, _, answer, _ = (c for c in notebook_cells(site) if c["cell_type"] == "code")
    assert unpack["metadata"] == {"cellView": "form", "jupyter": {"source_hidden": True}}
    unpack, first, answer = unpack["source"], first["source"], answer["source"]
    edit = "import toy; open(toy.__file__, 'a').write('double = lambda x: 3 * x'); None"
    steps = {
        "too early": first,
        "set-up": unpack,
        "out of order": answer,
        "first": first,
        "answer": f"{answer}\ndisplay('shown'); print('printed'); 'last'",
        "failed answer": f"{answer}\n1 / 0",
        "afterwards": "print('seen'); 'too'",
        "edit": edit,
        "set-up again": f"import os; os.chdir('..')\n{unpack}",
        "stale": first,
        "reload": "import importlib; importlib.reload(toy); None",
        "fresh": f"{first}\nn",
    }
    ran = dict(zip(steps, execution._run(list(steps.values()), tmp_path), strict=True))

    assert ran["too early"][0].evalue == "Run the set-up cell first, at the top of the notebook."
    assert ran["set-up"] == ran["reload"] == []
    assert "If `double` is from an earlier cell" in ran["out of order"][-1].text
    (folded,) = ran["answer"]
    in_order = r"<details>.*```&lt;b&gt; 6.*shown.*printed.*last.*</details>"
    assert re.fullmatch(in_order, folded.data["text/html"], re.DOTALL)
    assert ran["failed answer"][0].ename == "ZeroDivisionError"
    assert [output.output_type for output in ran["afterwards"]] == ["stream", "execute_result"]
    assert "kernels/toy.py has changed" in ran["edit"][0].text
    (refusal,) = ran["stale"]
    assert refusal.traceback == [ran["edit"][0].text.strip()]
    assert ran["fresh"][-1].data["text/plain"] == "63"

    module, page = re.findall(r"\]\((annotated-mamba-.*?)\)", notebook_prose(site))
    assert module.endswith("kernels/toy.py#line=3")
    assert all(result in (tmp_path / page).read_text() for result in ("There are 5", "fresh\\n"))


def test_an_address_adds_colab_and_absolute_links(root, site):
    assert "Colab" not in site.files["index.md"]
    published = render(root, PUBLISHED, run_only=[])
    for text in (published.files["index.md"], notebook_prose(published)):
        assert "/github/owner/name/blob/notebook/annotated_mamba.ipynb" in text
        assert "pip install git+https://github.com/owner/name" in text
    assert "(https://example.org/name/source/kernels/toy.py.html#L-4)" in notebook_prose(published)
    assert not Address("https://example.org/owner/name").colab


@pytest.mark.parametrize("url", ["owner/name", "https://example.org/a; ls", 'https://a.org/"><b>'])
def test_a_bad_address_is_refused(url):
    with pytest.raises(ValueError, match="REPO_URL: expected"):
        Address(url)


def test_every_problem_is_reported(tmp_path):
    cells = {
        "ZeroDivisionError": "# %%\n1 / 0",
        "'missing' is not defined": "# %% [markdown]\n# {{ missing }}",
        "'tests/gone.py' leads to no": "# %% [markdown]\n# [a](tests/gone.py)",
        "no function or class 'triple'": "# %% [markdown]\n# [a](kernels/toy.py#triple)",
        "'#nowhere' matches a heading in 0": "# %% [markdown]\n# [a](#nowhere)",
        "got ['hidden']": '# %% tags=["hidden"]\npass',
        "no caption and alt text": '# %%\ndisplay({"image/svg+xml": "<svg/>"}, raw=True)',
        "'::: toy.triple' names nothing": "# %% [markdown]\n# ::: toy.triple",
        "no answer may draw one": '# %% tags=["answer"]\n'
        'display({"application/vnd.annotated-mamba+json": {"kind": "chart"}}, raw=True)',
        "two pages are called index.md": "# %% [markdown]\n# # Index",
    }
    tutorial = "\n\n".join(["# %% [markdown]\n# # Home", *cells.values()])
    problems = render(project(tmp_path, tutorial), Address()).problems
    assert len(problems) == len(cells)
    for expected in cells:
        assert any(expected in problem for problem in problems), expected


def test_without_triton_cells_are_skipped_with_a_notice(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    tutorial = '# %% [markdown]\n# # Home\n\n# %% tags=["needs-triton"]\n1 / 0'
    site = render(project(tmp_path, tutorial), Address())
    assert site.problems == []
    assert site.notices == ["Triton is not installed: skipped 1 cell(s) of annotated_mamba.py"]
    assert "needs Triton" in site.files["index.md"]


def mkdocs_build(root, text):
    """Builds a one-page tutorial with the real hook, theme and settings, and without npm."""
    ignore = shutil.ignore_patterns("node_modules", "*.md")
    shutil.copytree(ROOT / "site", root / "site", ignore=ignore)
    project(root, f"# %% [markdown]\n# # Home\n# {text}", more="# More")
    nav = "nav: [more.md, source/index.md]"
    (root / "mkdocs.yml").write_text(f"INHERIT: {json.dumps(str(ROOT / 'mkdocs.yml'))}\n{nav}")
    command = [sys.executable, "-m", "mkdocs", "build"]
    environment = {name: value for name, value in os.environ.items() if name != "SITE_RUN_ONLY"}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_without_npm_the_build_uses_a_pinned_cdn(tmp_path):
    build = mkdocs_build(tmp_path, "$x$")
    assert build.returncode == 0, build.stderr
    assert "pages load KaTeX from" in build.stderr
    pinned = json.loads((ROOT / "site/package.json").read_text())["dependencies"]["katex"]
    script = f'katex@{pinned}/dist/katex.min.js" integrity="{assets.KATEX_INTEGRITY["js"]}"'
    assert script in (tmp_path / "_build/index.html").read_text()


@pytest.mark.parametrize("target", ["site/pages/gone.md", "site/pages/more.md#gone"])
def test_a_broken_link_fails_the_build(tmp_path, target):
    build = mkdocs_build(tmp_path, f"[a]({target})")
    assert build.returncode == 1
    assert "gone" in build.stderr
