import pytest

from mamba_kernels import compat


@pytest.fixture(autouse=True)
def _installed(recwarn):
    """On a machine with the real packages, another test may have imported them: hence `recwarn`."""
    compat.install()
    yield
    compat.uninstall()
