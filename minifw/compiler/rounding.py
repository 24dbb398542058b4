"""Whole numbers rounded upwards."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two_below(n: int) -> int:
    """Or equal to it."""
    return 1 << (n.bit_length() - 1)


def power_of_two_above(n: int) -> int:
    """Or equal to it."""
    return 1 << (n - 1).bit_length()
