"""Serves a built site on this machine, opens its pages in Chromium, and lists their faults."""

import os
import shutil
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

SCREENS = {
    "desktop": {"width": 1366, "height": 800},
    "phone": {"width": 390, "height": 740},
    "small phone": {"width": 375, "height": 740},
}
MOST_BYTES = 2_000_000  # uncompressed, with nothing cached, and with the search index
PAGE_FAULTS = Path(__file__).with_name("faults.js").read_text()


@contextmanager
def chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "expected Chromium on PATH, or its path in CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, destination):
        self.server.sizes[self.path] = os.fstat(source.fileno()).st_size
        super().copyfile(source, destination)

    def log_error(self, *_):
        self.server.faults.append(f"failed request: {self.path}")

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        server.sizes, server.faults = {}, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@dataclass
class Visit:
    page: Page
    sizes: dict  # of each file that was served
    events: list = field(default_factory=list)  # errors and bad requests so far

    def faults(self):
        total = sum(self.sizes.values())
        heavy = [f"too heavy: {total} bytes, {self.sizes}"] if total > MOST_BYTES else []
        return self.events + heavy + self.page.evaluate(PAGE_FAULTS)


@contextmanager
def visit(browser, folder, path, screen="desktop", scheme="light"):
    """A first visit to a page, with its charts drawn and its answers unfolded."""
    with (
        serve(folder) as server,
        browser.new_context(viewport=SCREENS[screen], color_scheme=scheme) as context,
    ):
        origin, events = f"http://127.0.0.1:{server.server_port}/", server.faults

        def refuse(route):
            events.append(f"outside request: {route.request.url}")
            route.abort()

        context.route(lambda url: not url.startswith(origin), refuse)
        page = context.new_page()
        page.on("console", lambda m: m.type == "error" and events.append(f"console: {m.text}"))
        page.on("pageerror", lambda error: events.append(f"console: {error}"))
        page.goto(origin + path)
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        settle(page)
        yield Visit(page, server.sizes, events)


def settle(page):
    """Waits for fonts and two frames. Vega draws as soon as its signals change."""
    page.evaluate(
        """async () => {
            await document.fonts.ready;
            for (let frame = 0; frame < 2; frame++) await new Promise(requestAnimationFrame);
        }"""
    )
