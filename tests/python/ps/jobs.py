"""Runs functions as the workers of a parameter server on a ranks.Job, and makes test data."""

import functools
import inspect

import numpy as np

import plait.ps
import ranks


def run(work, servers=1, workers=1, variables=None, **options):
    """Returns each worker's `work(job)`."""

    def main(_):
        with plait.ps.init(servers=servers, **options) as job:
            return work(job) if job.is_worker else job.serve()

    size = workers if options.get("layout") == "colocated" else servers + workers
    return ranks.run(size, main, **variables or {})[-workers:]


def on_workers(servers=1, workers=1, **options):
    """Makes a test run on each worker. Its first parameter gets the job."""

    def decorate(test):
        def launch(**fixtures):
            run(lambda job: test(job, **fixtures), servers, workers, **options)

        launch.__signature__ = _without_first_parameter(test)
        return functools.update_wrapper(launch, test)

    return decorate


def _without_first_parameter(function):
    signature = inspect.signature(function)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def keys_of(*keys):
    return np.array(keys, np.int64)


def ones(table, keys, factor=1):
    return np.full((len(keys), table.dim), factor, np.float32)


def batch(seed, dim, count=40, vocabulary=60):
    """Keys with repeats, from all over int64, and their gradients."""
    random = np.random.default_rng(seed)
    keys = spread(random.integers(vocabulary, size=count))
    return keys, random.normal(size=(count, dim)).astype(np.float32)


def spread(indices):
    """Maps small numbers to distinct keys all over int64."""
    return np.asarray(indices, np.int64) * np.int64(0x5851F42D4C957F2D)


def counter(job, name="counter", dim=2, **options):
    """A table whose rows are minus the sum of their gradients."""
    return job.table(name, dim=dim, optimizer=plait.ps.SGD(1), init=plait.ps.Zeros(), **options)
