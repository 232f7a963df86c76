"""Every built page, in Chromium."""

import ast
import base64
import hashlib
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from browsing import MOST_BYTES, SCREENS, settle, visit
from built_site import SITE, read
from playwright.sync_api import expect

from renderer.assets import KATEX_INTEGRITY

PAGES = sorted(path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html"))
PAGES.remove("404.html")  # its links are absolute, and work only at the published address
WRITTEN = [page for page in PAGES if not page.startswith("source/")]
CODE = [page for page in PAGES if page.endswith(".py.html")]
INTERACTIVE = [page for page in WRITTEN if '"bind":{' in read(page)]
CHAPTERS = [page for page in WRITTEN if 'class="label chapter"' in read(page)]
MANUAL = set(WRITTEN) - {*CHAPTERS, "index.html"}
BACKGROUND = "getComputedStyle(document.body).backgroundColor"


def brightness(css_colour):
    return int(css_colour.partition("(")[2].partition(",")[0])


def views():
    # The pages of code are many, and all alike. The largest stand for the rest.
    alike = sorted(CODE, key=lambda path: (SITE / path).stat().st_size)[:-4]
    for path in (path for path in PAGES if path not in alike):
        yield from [(path, "desktop", "light"), (path, "phone", "dark")]
        if path in WRITTEN:
            yield from [(path, "desktop", "dark"), (path, "small phone", "light")]


@pytest.mark.parametrize(("path", "screen", "scheme"), list(views()))
def test_a_page_has_no_faults(browser, path, screen, scheme):
    with visit(browser, SITE, path, screen, scheme) as opened:
        assert opened.faults() == []
        assert (brightness(opened.page.evaluate(BACKGROUND)) < 128) == (scheme == "dark")


def test_each_kind_of_fault_is_noticed(browser, tmp_path):
    (tmp_path / "big.js").write_text(" " * MOST_BYTES)
    (tmp_path / "index.html").write_text(
        """<script src="big.js"></script><script>undefined.x</script><img src="gone.png">
        <script>new Image().src = location.href.replace("127.0.0.1", "localhost")</script>
        <span class="arithmatex">x</span><p>$x$</p><div style="width: 2000px">wide</div>
        <figure class="chart"><div class="picture" aria-label="a"><svg></svg></div></figure>
        <figure><div class="picture" aria-label="b"><svg width="200" height="50">
          <path d="M0 0h9v9z"/><text x="170" y="20">too long</text><text x="170" y="22">over</text>
          <g id="text_1"><g transform="translate(9 40) scale(0.09)"><use href="#glyph"/></g></g>
          <defs><path id="glyph" d="M0 0h60v70z"/></defs>
        </svg></div><figcaption>The darker ones</figcaption></figure>
        <div class="md-typeset"><table style="width: 1500px"><tr><td>far</td></tr></table></div>"""
    )
    with visit(browser, tmp_path, "index.html") as opened:
        assert {fault.partition(":")[0] for fault in opened.faults()} == {
            *("console", "failed request", "outside request", "too heavy"),
            *("unrendered maths", "raw markup", "empty chart", "sideways scroll"),
            *("small text", "clipped label", "overlapping labels"),
            *("shade in a caption", "hidden column"),
        }


def moves(control):
    """Gives a menu, radio group, slider or checkbox each of its other values, then its own again.

    It pauses at each of the others. For a slider those are its two ends.
    """
    if (menu := control.locator("select")).count():
        start, count = menu.evaluate("menu => [menu.selectedIndex, menu.length]")
        yield from (menu.select_option(index=index) for index in range(count) if index != start)
        menu.select_option(index=start)
    elif (slider := control.locator("[type=range]")).count():
        start = slider.input_value()
        ends = [slider.get_attribute(end) for end in ("min", "max")]
        yield from (slider.fill(end) for end in ends if float(end) != float(start))
        slider.fill(start)
    elif control.locator("[type=radio]").count():
        chosen = control.locator("input:checked").element_handle()
        yield from (
            each.click() for each in control.locator(":not(:checked)[type=radio]").element_handles()
        )
        chosen.click()
    else:
        yield control.locator("[type=checkbox]").click()
        control.locator("[type=checkbox]").click()


@pytest.mark.parametrize("path", INTERACTIVE)
def test_each_value_of_a_control_changes_its_chart_and_fits_a_phone(browser, path):
    with visit(browser, SITE, path, "phone") as opened:
        controls = opened.page.locator(".vega-bind").all()
        assert controls
        for control in controls:
            picture = control.locator("xpath=ancestor::figure").locator(".picture")
            settle(opened.page)
            before = picture.inner_html()
            for _ in moves(control):
                settle(opened.page)
                assert picture.inner_html() != before, f"{control.inner_text()!r} changes nothing"
                assert opened.faults() == []


def test_after_back_the_controls_still_say_what_the_chart_shows(browser):
    state = "f => [...f.querySelectorAll('select, input')].map(c => [c.value, c.checked])"
    with visit(browser, SITE, "benchmarks.html") as opened:
        page = opened.page
        figure = page.locator("figure", has=page.locator("select")).first

        def look():
            expect(figure).to_have_attribute("data-drawn", "")
            settle(page)
            return figure.evaluate(state), drawn()

        def drawn():
            return figure.locator(".role-mark path").evaluate_all("p => p.map(x => x.outerHTML)")

        first = look()
        next(moves(figure.locator(".vega-bind").first))
        chosen = look()
        assert chosen != first
        page.goto(page.url.replace("benchmarks", "building"))
        page.go_back()
        assert look() in (first, chosen)


def test_six_figures_or_more_are_interactive():
    figures = [figure for page in CHAPTERS for figure in read(page).split("<figure")]
    assert sum('"bind":{' in figure for figure in figures) >= 6


def test_the_switch_recolours_charts(browser):
    with visit(browser, SITE, "index.html") as opened:
        label = opened.page.locator(".chart .role-axis-label text").first
        ink = "text => getComputedStyle(text).fill"
        assert brightness(label.evaluate(ink)) < 128
        opened.page.get_by_title("Switch to dark mode").click()
        settle(opened.page)
        assert brightness(label.evaluate(ink)) > 128


@pytest.mark.parametrize("screen", SCREENS)
def test_the_first_screen_offers_read_run_install_and_the_plot(browser, screen):
    with visit(browser, SITE, "index.html", screen) as opened:
        page = opened.page
        expect(page.locator(".actions strong")).to_have_text(["Read", "Run", "Install"])
        expect(page.locator(".actions")).to_be_in_viewport(ratio=1)
        expect(page.locator(".chart .picture").first).to_be_in_viewport(ratio=0.5)
        with page.expect_download() as download:
            page.get_by_text("Download the notebook").click()
        assert download.value.path().read_bytes() == (SITE / "annotated_mamba.ipynb").read_bytes()


@pytest.mark.parametrize("screen", ["desktop", "phone"])
@pytest.mark.parametrize("word", ["Blelloch", "cu_seqlens"])
def test_search_leads_to_the_word(browser, screen, word):
    with visit(browser, SITE, "index.html", screen) as opened:
        page = opened.page
        page.locator(
            ".md-header__button[for=__search]" if screen == "phone" else "[name=query]"
        ).click()
        page.locator("[name=query]").press_sequentially(word)
        result = page.locator(".md-search-result__link", has_text=word).first
        with page.expect_navigation():
            result.click()
        expect(page.locator("article.md-content__inner")).to_contain_text(word)
        assert opened.events == []


@pytest.mark.parametrize("word", ["varlen", "seq_idx", "packed", "cu_seqlens", "generate"])
def test_search_puts_the_manual_first(browser, word):
    with visit(browser, SITE, "index.html") as opened:
        opened.page.locator("[name=query]").press_sequentially(word)
        first = opened.page.locator(".md-search-result__item").first
        expect(first).to_contain_text(word, ignore_case=True)
        address = first.locator("a").first.get_attribute("href")
        assert Path(urlsplit(address).path).name in MANUAL


def test_the_benchmarks_open_with_results(browser):
    with visit(browser, SITE, "benchmarks.html", "phone") as opened:
        expect(opened.page.locator(".chart .picture").first).to_be_in_viewport(ratio=0.9)


def links_to_code(page):
    """The text, the page and the anchor of each link that a written page has to code."""
    link = r'<a href="(source/[^"#]+\.py\.html)#?([^"]*)"[^>]*>(.*?)</a>'
    for target, anchor, text in re.findall(link, read(page), re.DOTALL):
        yield re.sub("<.*?>", "", text), target, anchor


@pytest.mark.parametrize("page", CHAPTERS)
def test_a_chapter_links_to_a_definition_and_not_to_the_top_of_a_long_file(page):
    vague = [
        (text, target)
        for text, target, anchor in links_to_code(page)
        if not anchor and 'id="L-61"' in read(target) and not target.endswith(f"{text}.html")
    ]
    assert vague == []


def test_each_entry_of_the_api_links_to_its_definition(browser):
    with visit(browser, SITE, "api.html") as opened:
        page = opened.page
        names = page.locator(
            ".prose > .doc-object > .doc-heading .doc-object-name"
        ).all_inner_texts()
        links = [link for link in links_to_code("api.html") if link[0] == "source"]
        assert len(links) == len(names) > 0
        for name, (_, target, anchor) in zip(names, links, strict=True):
            line = re.search(f'id="{anchor}".*', read(target))[0]
            assert re.match(rf".*(def|class) {name}\b", re.sub("<.*?>", "", line)), name

        page.locator(".to-source a").last.click()
        expect(page.locator(":target")).to_be_in_viewport()
        expect(page.locator(":target")).to_contain_text(names[-1])


def test_the_api_gives_types_as_types(browser):
    """A colon in a docstring's Returns can make the words before it pass for a type."""
    with visit(browser, SITE, "api.html") as opened:
        types = opened.page.locator(".doc-section-item > code").all_inner_texts()
        assert types
        for annotation in types:
            ast.parse(annotation, mode="eval")


@pytest.mark.parametrize("kind", KATEX_INTEGRITY)
def test_the_cdn_fallback_is_pinned_to_the_katex_that_was_tested(kind):
    digest = hashlib.sha384((SITE / f"vendor/katex/dist/katex.min.{kind}").read_bytes()).digest()
    assert KATEX_INTEGRITY[kind] == f"sha384-{base64.b64encode(digest).decode()}"
