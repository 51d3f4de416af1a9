"""Settings of the libraries under a training process, each worth a good part of its speed."""

import os
from contextlib import suppress
from pathlib import Path

# By default glibc hands a large block back when it is freed, and each message would pay for its
# pages anew. Huge pages make a table's scattered rows cheaper to reach, and glibc gives them
# only to its first arena.
_MALLOC = {"mmap_threshold": 2**25, "trim_threshold": 2**26, "hugetlb": 1, "arena_max": 1}


def role_environment() -> dict[str, str]:
    """What a role's process must be started with."""
    settings = [f"glibc.malloc.{name}={number}" for name, number in _MALLOC.items()]
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ":".join(settings))}


def choose_matmul_kernels(processor: Path = Path("/proc/cpuinfo")) -> None:
    """Paddle's MKL of 2019 has only SSE2 kernels for AMD, unless it is told to use AVX2."""
    with suppress(OSError):
        if {"AuthenticAMD", "avx2", "fma"} <= set(processor.read_text().split()):
            os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
