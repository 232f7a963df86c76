// What a reader would see wrong on the open page.
() => {
  const faults = [];
  const all = (selector) => [...document.querySelectorAll(selector)];
  const report = (kind, text) => faults.push(`${kind}: ${text.trim().slice(0, 120)}`);

  for (const maths of all(".arithmatex")) {
    // KaTeX draws an unknown command in its error colour, and does not mark it otherwise.
    const bad = maths.querySelector(".katex-error, [mathcolor='#cc0000']");
    if (bad || !maths.querySelector(".katex")) report("unrendered maths", maths.textContent);
  }

  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const { data, parentElement } = texts.currentNode;
    if (parentElement.closest("code, pre, script, style, .arithmatex")) continue;
    if (/\$|\\[([a-z]|\{\{|```|\*\*|\]\(/.test(data)) report("raw markup", data);
  }

  function checkLabels(picture) {
    const frame = picture.querySelector("svg").getBoundingClientRect();
    const scale = (element) => Math.hypot(element.getScreenCTM().a, element.getScreenCTM().b);
    // Vega writes text. matplotlib draws each glyph as an outline, from a font 100 units high.
    const size = (label) =>
      label.matches("text")
        ? parseFloat(getComputedStyle(label).fontSize) * scale(label)
        : 100 * Math.min(...[...label.querySelectorAll("use")].map(scale));
    const labels = [...picture.querySelectorAll("text, g[id^=text_] > g[transform]")]
      .map((label) => ({ label, box: label.getBoundingClientRect() }))
      .filter(({ label, box }) => box.width > 0 && getComputedStyle(label).opacity > 0);
    const least = 10 * Math.min(1, innerWidth / 390);
    labels.forEach(({ label, box }, index) => {
      const name = `${label.textContent || label.parentElement.id} in ${picture.ariaLabel}`;
      if (size(label) < least) report("small text", `${size(label).toFixed(1)} px: ${name}`);
      const spill = [frame.left - box.left, box.right - frame.right];
      spill.push(frame.top - box.top, box.bottom - frame.bottom);
      if (Math.max(...spill) > 1.5 || label.textContent.endsWith("…")) report("clipped label", name);
      const meets = ({ box: other }) =>
        Math.min(box.right, other.right) - Math.max(box.left, other.left) > 2 &&
        Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top) > 4;
      if (labels.slice(0, index).some(meets)) report("overlapping labels", name);
    });
  }

  const isDrawn = (mark) => mark.getBBox().width + mark.getBBox().height > 0;
  for (const figure of all("figure")) {
    const picture = figure.querySelector(".picture");
    const marks = figure.matches(".chart") ? ".role-mark > *" : "path";
    const wide = picture.querySelector("svg")?.getBoundingClientRect().width > 100;
    if (!wide || ![...picture.querySelectorAll(marks)].some(isDrawn)) {
      report("empty chart", picture.ariaLabel);
      continue;
    }
    checkLabels(picture);
    // What is darker on a light page is brighter on a dark one.
    const shade = /\b(dark|bright|pale|light|white|black)(e?r|e?st)?\b/i;
    const caption = figure.querySelector("figcaption")?.textContent ?? "";
    if (shade.test(caption)) report("shade in a caption", caption);
  }

  for (const table of all(".md-typeset table")) {
    const cells = [...table.querySelectorAll("th, td")].filter((cell) => !cell.closest("thead"));
    const edge = Math.max(...cells.map((cell) => cell.getBoundingClientRect().right));
    const column = table.closest(".md-typeset").getBoundingClientRect();
    if (edge > column.right + 1) report("hidden column", table.textContent.replace(/\s+/g, " "));
  }

  const { scrollWidth, clientWidth } = document.documentElement;
  if (scrollWidth > clientWidth) report("sideways scroll", `${scrollWidth} > ${clientWidth} px`);
  return faults;
}
