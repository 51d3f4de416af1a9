"""Quantities as people read them."""


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5 or unit == "GB":
            break
        nbytes /= 1000
    return f"{nbytes:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def share(part: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{int(part * 1e4 + 1e-6) / 100:g}%"
