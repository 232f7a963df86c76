"""Why the kernel is the way it is: which tile wins where."""

from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from figures import results, style
from figures.charts.parts import BINARY_LABEL, LENGTH_TITLE, choose, data, finish

# Cells are opaque and pale, so that their dark text reads on a page of either colour.
LOOP, LEVEL, TREE, CELL_TEXT = "#6db7ea", "#eeeeee", "#f0b040", "#1a1a1a"


def loop_or_tree() -> Any:
    views = {"whole, in one program": False, "split if that is faster": True}
    cells = pd.concat(results.best_tiles(split).assign(view=view) for view, split in views.items())
    cells = cells.dropna(subset="loop_over_tree")
    cells["lean"] = np.log2(cells["loop_over_tree"])
    margins = 2 ** cells["lean"].abs()
    cells["text"] = [
        f"{'loop' if lanes == 1 else 'tree'}\n{margin:.{int(margin < 10)}f}×"
        for lanes, margin in zip(cells["lanes_along_time"], margins, strict=True)
    ]
    axis = alt.Axis(labelExpr=BINARY_LABEL, labelAngle=0, ticks=False, domain=False)
    base = alt.Chart().encode(
        alt.X("length:O", title=LENGTH_TITLE, axis=axis),
        alt.Y("rows:O", title="batch × dim (rows)", sort="descending", axis=axis),
    )
    details = ["rows", "length", "tile", "lanes_along_time", "segments", "ms"]
    colours = alt.Scale(
        domain=[-1.5, 0, 1.5], range=[LOOP, LEVEL, TREE], clamp=True, interpolate="rgb"
    )
    chart = alt.layer(
        base.mark_rect(stroke=style.FAINT, strokeWidth=0.5).encode(
            alt.Color("lean:Q", scale=colours, legend=None), tooltip=details
        ),
        base.mark_text(lineBreak="\n", dy=-6, fontSize=11, color=CELL_TEXT).encode(text="text:N"),
        data=data(cells, *details, "view", "lean", "text"),
    )
    return finish(
        choose(chart, "view", cells["view"], "Sequence"),
        "Loop or tree?",
        ["the faster kind of tile, and its lead over the other", results.hardware("tiles")],
        "A map over rows and length, with each cell coloured by whether a loop or a tree wins.",
        height=42 * cells["rows"].nunique(),
    )
