"""Checks of arguments that several parts of the package share."""

import operator
from typing import Any

from plait._errors import ArgumentError


def as_integer(name: str, value: Any, bits: float = 32) -> int:
    """`value` as an int that fits a signed type of so many bits. `math.inf` sets no bound."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"plait: {name} must be an integer, not {value!r}") from None
    if number.bit_length() >= bits and number != -(2 ** (bits - 1)):
        raise ArgumentError(f"plait: {name} is {number}, which is out of range for int{bits}")
    return number


def integer(name: str, value: Any, bits: float = 64) -> int:
    """Like as_integer(), but it refuses True and False."""
    if isinstance(value, bool):
        raise ArgumentError(f"plait: {name} must be an integer, not {value!r}")
    return as_integer(name, value, bits)


def at_least(name: str, number: int, least: int) -> int:
    if number < least:
        raise ArgumentError(f"plait: {name} is {number}, but must be {least} or more")
    return number


def positive(name: str, value: Any) -> int:
    return at_least(name, as_integer(name, value), 1)


def is_text(value: object) -> bool:
    """Whether it is a string that UTF-8 can encode."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise ArgumentError(f"plait: {name} must be callable, not {type(value).__name__}")
