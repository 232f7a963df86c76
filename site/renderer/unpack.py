# @title Set-up: run this first, and again after a restart
def _unpack(folder: str, archive: str) -> object:
    """Unpacks mamba_kernels, its tests, the figures and the data. A second run keeps your edits."""
    import base64
    import importlib.util
    import io
    import os
    import subprocess
    import sys
    import tempfile
    import zipfile

    folder = os.path.realpath(globals().get("set_up", folder))
    if not os.path.isdir(folder):
        with tempfile.TemporaryDirectory(dir=os.path.dirname(folder)) as scratch:
            zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))).extractall(f"{scratch}/files")
            os.rename(f"{scratch}/files", folder)
    if folder not in sys.path:
        sys.path.append(folder)

    # Colab has all of these. PyTorch and Triton are never installed or upgraded from here.
    needed = ("altair", "matplotlib", "numpy", "pandas", "tqdm")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *missing], check=True)
    importlib.invalidate_caches()
    return importlib.import_module("notebook_session").start()
