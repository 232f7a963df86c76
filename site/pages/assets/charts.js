// Draws each chart from the Vega specification that the build left inside it.
(() => {
  const element = (name, properties) => Object.assign(document.createElement(name), properties);
  const tooltip = document.body.appendChild(element("dl", { className: "tooltip", hidden: true }));

  function showTooltip(_handler, event, _item, value) {
    tooltip.hidden = value == null || value === "";
    if (tooltip.hidden) return;
    const rows = typeof value === "object" ? Object.entries(value) : [["", value]];
    const cell = (name, textContent) => element(name, { textContent });
    tooltip.replaceChildren(...rows.flatMap(([key, text]) => [cell("dt", key), cell("dd", text)]));
    const room = document.documentElement.clientWidth - tooltip.offsetWidth - 4;
    tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 14, room))}px`;
    tooltip.style.top = `${event.clientY + 14}px`;
  }
  addEventListener("scroll", () => (tooltip.hidden = true), { passive: true });

  async function draw(figure) {
    const picture = figure.querySelector(".picture");
    const spec = JSON.parse(picture.querySelector("script").textContent);
    // Outside the picture, whose role would hide them from screen readers.
    const controls = element("div", { className: "controls" });
    picture.after(controls);
    const view = new vega.View(vega.parse(spec), {
      renderer: "svg",
      container: picture,
      bind: controls,
      hover: true,
      tooltip: showTooltip,
    });
    await view.logLevel(1).runAsync(); // 1 sends errors to the console
    // After Back, a browser would put the controls as they were left, and not tell the chart.
    for (const control of controls.querySelectorAll("input, select")) control.autocomplete = "off";
    figure.dataset.drawn = "";
  }

  document.querySelectorAll("figure.chart").forEach(draw);
  // A chart inside a folded answer had no width to fill.
  document.addEventListener("toggle", () => dispatchEvent(new Event("resize")), true);
})();
