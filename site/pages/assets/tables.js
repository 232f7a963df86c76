// A table that is too wide for the screen is set smaller, and if that is not enough it becomes a
// block for each row, so that no column hides.
(() => {
  const tables = document.querySelectorAll(".md-typeset table:not([class])");
  for (const table of tables) {
    const headings = [...(table.tHead?.rows[0].cells ?? [])].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("tbody tr > *")) {
      cell.dataset.heading = headings[cell.cellIndex] ?? "";
    }
    headings.forEach((_, index) => {
      const column = [...table.rows].map((row) => row.cells[index]).filter(Boolean);
      if (column.slice(1).every((cell) => /^[\d.,×%–]+$/.test(cell.textContent.trim()))) {
        for (const cell of column) cell.style.textAlign = "right";
      }
    });
  }

  function fit() {
    for (const table of tables) {
      const column = table.closest(".box, details, .prose, .home");
      const room = column.clientWidth - 2 * parseFloat(getComputedStyle(column).paddingLeft);
      for (const form of ["plain", "tight", "stacked"]) {
        table.dataset.form = form;
        if (Math.max(table.scrollWidth, table.offsetWidth) <= room + 1) break;
      }
    }
  }
  addEventListener("resize", fit);
  document.addEventListener("toggle", fit, true);
  addEventListener("load", fit);
  fit();
})();
