"""The cell that lets the notebook run alone: it carries the project's files inside it."""

import base64
import hashlib
import io
import zipfile
from pathlib import Path

LINE = 4000  # editors choke on one very long line


def unpacking_cell(files: dict[str, bytes]) -> tuple[str, str]:
    """The cell's code, and the folder into which it unpacks these files."""
    files = files | {"notebook_session.py": Path(__file__).with_name("session.py").read_bytes()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in sorted(files.items()):
            # ZipInfo's fixed date makes the same files give the same archive.
            archive.writestr(zipfile.ZipInfo(path), content, zipfile.ZIP_DEFLATED, 9)
    # Named after its content, so that a newer notebook never runs on an older one's files.
    folder = f"annotated-mamba-{hashlib.sha256(buffer.getvalue()).hexdigest()[:8]}"
    text = base64.b64encode(buffer.getvalue()).decode()
    lines = "\n".join(text[start : start + LINE] for start in range(0, len(text), LINE))
    code = Path(__file__).with_name("unpack.py").read_text(encoding="utf-8")
    return f'{code}\n\nset_up = _unpack("{folder}", """\n{lines}\n""")', folder
