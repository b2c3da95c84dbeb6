"""Options and fixtures of all tests.

Because of this file pytest puts its folder on the module path, so any test can import `ranks`.
"""

import os
from importlib.util import find_spec

import pytest

# Without this, an import that checks for a GPU initialises CUDA, which breaks it in forked ranks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
pytest.register_assert_rewrite("ranks", "pytorch.helpers", "pretrained.models")


def pytest_addoption(parser):
    parser.addoption(
        "--require-examples",
        action="store_true",
        help='fail, not skip, the tests that need the dependency group "examples"',
    )


@pytest.fixture
def needs_packages(request):
    """A function that ends the test unless the named packages of the group "examples" are there.

    It does not import them, because the forked ranks of all later tests would inherit them.
    """

    def check(*names):
        if missing := [name for name in names if not find_spec(name)]:
            end = pytest.fail if request.config.getoption("--require-examples") else pytest.skip
            end(f"needs {' and '.join(missing)}; run `make .venv/has-examples`")

    return check
