"""`plait doctor`: checks this installation and host, and says how to mend what fails."""

import argparse

from plait.doctor import _host, _self_test, _software
from plait.doctor._report import Report

__all__: list[str] = []


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It also builds the PyTorch adapter, unless that is ready or cached."


def run(_: argparse.Namespace) -> int:
    report = Report()
    native_works = _software.check_native_library(report)
    _host.check_cores(report)
    _host.check_interfaces(report)
    adapter_works = native_works and _software.check_pytorch(report)
    if native_works:
        _self_test.check(report, "numpy")
    if adapter_works:
        _self_test.check(report, "torch")
    return report.conclude()
