"""Where `make site` left its files."""

import os
from pathlib import Path

SITE = Path(os.environ.get("SITE_DIR", Path(__file__).parents[2] / "_build")).resolve()
if not (SITE / "index.html").exists():
    raise FileNotFoundError(f"expected a built site in {SITE}: run `make site` first")

NOTEBOOK = SITE / "annotated_mamba.ipynb"


def read(path):
    return (SITE / path).read_text(encoding="utf-8")
