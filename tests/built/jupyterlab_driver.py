"""Starts JupyterLab on a folder, and works a notebook in it from Chromium.

NOTEBOOK_PYTHON names an interpreter other than this one, such as one with Colab's packages only.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from browsing import SCREENS
from playwright.sync_api import TimeoutError as PlaywrightTimeout

CELLS = (
    """() => jupyterapp.shell.currentWidget.content.widgets.map(({ model }) => model.toJSON())"""
)
SELECT = """async (index) => {
    const { id, content: notebook } = jupyterapp.shell.currentWidget;
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    await notebook.scrollToItem(index, "start");
    return id;
}"""
# What running a cell does, without making it the active one, which takes JupyterLab far longer.
RUN_EACH = """async (indices) => {
    const { content, sessionContext } = jupyterapp.shell.currentWidget;
    for (const cell of indices.map((index) => content.widgets[index])) {
        await cell.constructor.execute(cell, sessionContext);
    }
}"""
READY = """() => {
    const session = window.jupyterapp?.shell.currentWidget?.sessionContext?.session;
    return session?.kernel?.connectionStatus == "connected" && session.kernel.status == "idle";
}"""


class Lab:
    """The notebook in front. Cells are named by their index."""

    def __init__(self, page, outside):
        self.page, self.outside = page, outside  # the requests that tried to leave this machine

    def command(self, name):
        self.page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)

    def cells(self):
        return self.page.evaluate(CELLS)

    def select(self, index):
        """Scrolls to a cell, and returns it."""
        panel = self.page.evaluate(SELECT, index)
        return self.page.locator(f"[id='{panel}'] .jp-Cell.jp-mod-active")

    def reveal(self, index, selector):
        """Something in a cell. A long jump can land short while the cells between are laid out."""
        for _ in range(30):
            found = self.select(index).locator(selector).first
            with suppress(PlaywrightTimeout):
                found.wait_for(timeout=2000)
                return found
        raise AssertionError(f"cell {index} shows no {selector}: {str(self.outputs(index))[:300]}")

    def outputs(self, index):
        script = "i => jupyterapp.shell.currentWidget.content.widgets[i].model.outputs.toJSON()"
        return self.page.evaluate(script, index)

    def run(self, index):
        self.select(index)
        self.command("notebook:run-cell")
        return self.outputs(index)

    def run_each(self, indices):
        """Runs these cells in this order, and does not stop at an error."""
        self.page.evaluate(RUN_EACH, indices)

    def type(self, index, code):
        self.reveal(index, ".cm-content").click()
        self.page.keyboard.press("ControlOrMeta+a")
        self.page.keyboard.insert_text(code)

    def run_own(self, code):
        """Runs code in a cell of the reader's own, below the last, and removes that again."""
        last = self.page.evaluate("jupyterapp.shell.currentWidget.content.widgets.length - 1")
        self.select(last)
        self.command("notebook:insert-cell-below")
        self.type(last + 1, code)
        outputs = self.run(last + 1)
        self.command("notebook:delete-cell")
        return outputs

    def restart(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.page.wait_for_function(READY)


@contextmanager
def jupyterlab(browser, notebook, home):
    """Opens a notebook as a new user would, with no network. Jupyter's own files go in `home`."""
    ours = ("PYTHONPATH", "TRITON_INTERPRET", "TRITON_DEFAULT_FP_FUSION")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment |= {name: str(home / name) for name in folders}
    environment["PIP_NO_INDEX"] = "1"  # an attempt to install anything fails the run
    command = [
        *(os.environ.get("NOTEBOOK_PYTHON", sys.executable), "-m", "jupyterlab"),
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly", "--log-level=WARN"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(command, cwd=notebook.parent, env=environment) as server:
        try:
            address = _address(server, home / "JUPYTER_RUNTIME_DIR")
            with browser.new_context(viewport=SCREENS["desktop"]) as context:
                outside = []

                def refuse(route):
                    outside.append(route.request.url)
                    route.abort()

                context.route(lambda url: not url.startswith(address["url"]), refuse)
                context.set_default_timeout(120_000)
                page = context.new_page()
                page.goto(f"{address['url']}lab/tree/{notebook.name}?token={address['token']}")
                page.wait_for_function(READY)
                yield Lab(page, outside)
        finally:
            server.terminate()


def _address(server, runtime):
    for _ in range(1200):
        assert server.poll() is None, "JupyterLab did not start"
        # It writes this page after the file that describes it.
        if (runtime / f"jpserver-{server.pid}-open.html").exists():
            return json.loads((runtime / f"jpserver-{server.pid}.json").read_text())
        time.sleep(0.1)
    raise TimeoutError("JupyterLab did not start in two minutes")
