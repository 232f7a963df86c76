"""The published notebook, alone in an empty folder, in a reader's hands in JupyterLab."""

import re

from built_site import NOTEBOOK
from jupyterlab_driver import jupyterlab
from playwright.sync_api import expect

from renderer.notebook_code import VEGA_LITE

PATIENCE_MS = 60_000


def test_a_reader_runs_edits_runs_again_and_restarts(browser, tmp_path):
    """One test, since each step needs the kernel as the last one left it."""
    (tmp_path / "work").mkdir()
    copy = tmp_path / "work" / NOTEBOOK.name
    copy.write_bytes(NOTEBOOK.read_bytes())
    with jupyterlab(browser, copy, tmp_path) as lab:
        figures = look_through(lab)
        lab.command("notebook:run-all-cells")
        assert_all_ran(lab)
        assert look_through(lab) >= figures
        (folder,) = copy.parent.glob("annotated-mamba-*")
        assert str(folder.resolve()) in text(lab.run_own("import mamba_kernels; mamba_kernels"))

        break_and_mend_the_first_kernel(lab)
        run_each_cell_again_from_the_last(lab)
        follow_links(lab)
        edit_the_package(lab, folder)
        restart_in_the_wrong_order(lab)
        assert "'taken'" in text(
            lab.run_own("from mamba_kernels import discretization as d; d.EDIT")
        )
        assert lab.outside == []


def code(lab):
    return {index: cell for index, cell in enumerate(lab.cells()) if cell["cell_type"] == "code"}


def find(lab, pattern, kind="code"):
    """The first cell that matches, and is not folded."""
    cells = enumerate(lab.cells())
    shown = ((i, c) for i, c in cells if c["cell_type"] == kind and "jupyter" not in c["metadata"])
    return next((index, cell) for index, cell in shown if re.search(pattern, cell["source"]))


def text(outputs):
    parts = (o.get("text") or o.get("evalue") or o["data"].get("text/plain", "") for o in outputs)
    return "".join(parts)


def errors(outputs):
    return [f"{o['ename']}: {o['evalue']}" for o in outputs if o["output_type"] == "error"]


def assert_all_ran(lab):
    cells = code(lab).values()
    assert [(c["source"][:400], failed) for c in cells if (failed := errors(c["outputs"]))] == []
    assert all(cell["execution_count"] for cell in cells)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "Warning" not in text(output for output in outputs if output.get("name") == "stderr")


def assert_drawn(lab, index):
    drawing = lab.reveal(index, ".jp-OutputArea img, .vega-embed svg:has(.role-mark path)")
    assert (
        drawing.evaluate("async d => (await d.decode?.(), d.naturalWidth ?? d.clientWidth)") > 300
    )


def look_through(lab):
    """Sees that figures are drawn, and answers give nothing away. Returns the figures' cells.

    Scrolling is slow. So it goes to each live chart, but to a sample of pictures and answers.
    """
    cells = code(lab)
    figures = [index for index, cell in cells.items() if "[Figure: " in text(cell["outputs"])]
    charts = [index for index in figures if VEGA_LITE in str(cells[index]["outputs"])]
    answers = [i for i, cell in cells.items() if "answer" in cell["metadata"].get("tags", ())]
    assert figures and answers
    for index in sorted({*charts, *figures[::10]}):
        assert_drawn(lab, index)
    for cell in (cells[index] for index in answers):
        assert cell["metadata"]["jupyter"]["source_hidden"]
        assert all(o["data"]["text/html"].startswith("<details>") for o in cell["outputs"])
    for index in [index for index in answers if cells[index]["outputs"]][::6]:
        lab.reveal(index, "summary")
        seen = lab.select(index)
        lines = [line for line in seen.inner_text().splitlines() if re.search("[a-z✓]", line)]
        assert lines == ["# @title Answer, in code", "Answer: the output"]
    expect(lab.page.locator("mjx-container").first).to_be_attached()
    expect(lab.page.locator("mjx-merror")).to_have_count(0)
    return set(figures)


def break_and_mend_the_first_kernel(lab):
    index, cell = find(lab, r"@triton\.jit")
    unmasked = re.sub(r", mask=[^)]*", "", cell["source"])
    assert unmasked != cell["source"]
    lab.type(index, unmasked)
    failed = lab.run(index)
    assert errors(failed) and "✓" not in text(failed)
    lab.type(index, cell["source"])
    assert text(lab.run(index)).startswith("✓")


def run_each_cell_again_from_the_last(lab):
    before = {i: c for i, c in code(lab).items() if "slow" not in c["metadata"].get("tags", ())}
    lab.run_each(list(reversed(before)))
    assert_all_ran(lab)
    after = code(lab)
    for index, cell in before.items():
        assert after[index]["execution_count"] > cell["execution_count"]
        ticks = [str(each["outputs"]).count("✓") for each in (cell, after[index])]
        assert ticks[0] == ticks[1], cell["source"][:400]


def follow_links(lab):
    index, _ = find(lab, r"\.py#line=", "markdown")
    lab.reveal(index, "a[href*='.py']:not(:has-text('.py'))").click()
    editor = "jupyterapp.shell.currentWidget.content.editor"
    line = f"{editor}?.getLine({editor}.getCursorPosition().line)"
    lab.page.wait_for_function(f"/^\\s*(def|class) /.test({line})", timeout=PATIENCE_MS)
    lab.command("application:close")

    index, _ = find(lab, r"benchmarks\.ipynb", "markdown")
    lab.reveal(index, "a[href*='benchmarks.ipynb']").click()
    opened = "jupyterapp.shell.currentWidget.context"
    lab.page.wait_for_function(f"{opened}.path.endsWith('benchmarks.ipynb') && {opened}.isReady")
    chart = next(i for i, cell in code(lab).items() if "[Figure: " in text(cell["outputs"]))
    assert_drawn(lab, chart)
    lab.page.locator(".lm-DockPanel-tabBar .lm-TabBar-tab", has_text=NOTEBOOK.name).click()


def edit_the_package(lab, folder):
    module = folder / "kernels/mamba_kernels/discretization.py"
    module.write_text(module.read_text() + 'EDIT = "taken"\n')
    assert errors(lab.run(min(code(lab)))) == []  # set-up, again
    (refusal,) = lab.run(find(lab, r"check\(")[0])
    (advice,) = refusal["traceback"]
    assert "discretization.py has changed" in advice and "Restart" in advice


def restart_in_the_wrong_order(lab):
    set_up, (kernel, _) = min(code(lab)), find(lab, r"@triton\.jit")
    lab.restart()
    some = list(code(lab))[1::12]
    lab.run_each(some)
    advice = {text(lab.outputs(index)) for index in some}
    assert advice == {"Run the set-up cell first, at the top of the notebook."}

    if "False" in text(lab.run_own("import torch, triton; torch.cuda.is_available()")):
        (advice,) = lab.run(set_up)[0]["traceback"]
        assert "Triton was imported before" in advice and "Restart" in advice
        lab.restart()
    assert errors(lab.run(set_up)) == []
    assert "run all the cells above" in text(lab.run(kernel))
