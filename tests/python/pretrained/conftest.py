"""Runs this folder's tests in processes forked from one that has imported Transformers and PEFT.

The imports take seconds, so they are made once. They are not made in pytest's own process, because
the ranks of all later tests would inherit them.
"""

import contextlib
import importlib
import multiprocessing
import os
import sys
from functools import partial

import pytest

from ranks import Process

_PRELOADED = [
    "peft",
    "peft.utils.transformers_weight_conversion",
    "torch._dynamo",
    "torch.distributed.tensor.parallel",
    "plait.torch._pipeline.sharding.stages",
    "transformers.models.auto.tokenization_auto",
    "plait.torch._pipeline.pretrained.pipeline",
    "transformers.models.llama.modeling_llama",
]


def _run(test, arguments):
    with contextlib.redirect_stdout(sys.stdout):  # Holds a reference, or a rank would close stdout.
        test(**arguments)


def _serve(connection):
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name in _PRELOADED:
        importlib.import_module(name)
    importlib.import_module("torch").set_num_threads(1)
    models = importlib.import_module("pretrained.models")
    while True:
        test, arguments = connection.recv()
        run = partial(_run, test, arguments | {"models": models})
        process = Process(run, dict(os.environ), "the test")
        process.exit_code = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        connection.send((process.exit_code, process.output()))
        process.close()


@pytest.fixture(scope="session")
def _server():
    started = []

    def connect():
        if not started:
            own, other = multiprocessing.Pipe()
            process = Process(partial(_serve, other), dict(os.environ), "server", capture=False)
            other.close()
            started.append((process, own))
        return started[0][1]

    yield connect
    for process, _ in started:
        process.close()


@pytest.fixture
def models(needs_packages, _server):
    """In the test's own process this is the module pretrained.models."""
    needs_packages("torch", "transformers", "peft")
    return _server()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if (connection := arguments.pop("models", None)) is None:
        return None
    connection.send((pyfuncitem.obj, arguments))
    code, output = connection.recv()
    if code != 0:
        pytest.fail(output, pytrace=False)
    return True
