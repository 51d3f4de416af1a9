"""Settings of the libraries under a training process, and rewrites of the program that it runs.

Each is worth a good part of its speed on a CPU, and changes no more than the order of sums.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..execution.emulation import Emulation, for_device
from ..execution.session import load_paddle
from ..ir.edit import Copier
from ..ir.model import Program
from ..passes.biases import fuse_biases

# By default glibc hands a large block back when it is freed, and each message would pay for its
# pages anew. Huge pages make a table's scattered rows cheaper to reach, and glibc gives them
# only to its first arena.
_MALLOC = {"mmap_threshold": 2**25, "trim_threshold": 2**26, "hugetlb": 1, "arena_max": 1}
# MKL's numbers for its kernels, with the flags that each needs.
_MKL_KERNELS = {
    "7": {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"},
    "5": {"avx2", "fma"},
}
# A matmul gains from one more thread for each this many multiplications.
_PRODUCTS_A_THREAD = 2**24


def role_environment() -> dict[str, str]:
    """What a role's process must be started with."""
    settings = [f"glibc.malloc.{name}={number}" for name, number in _MALLOC.items()]
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", ":".join(settings))}


def choose_matmul_kernels(processor: Path = Path("/proc/cpuinfo")) -> None:
    """Paddle's MKL of 2019 has only SSE2 kernels for AMD, unless it is told what the CPU has."""
    # Its idle threads would spin for 200 ms, on cores that the data's reader or another job needs.
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    with suppress(OSError):
        flags = set(processor.read_text().split())
        usable = [kernels for kernels, needed in _MKL_KERNELS.items() if needed <= flags]
        if "AuthenticAMD" in flags and usable:
            os.environ.setdefault("MKL_DEBUG_CPU_TYPE", usable[0])


def share_out_matmuls(main: Program, batch_size: int) -> None:
    """Gives a lone trainer's matmuls as many threads as the largest can use and the CPU has."""
    weights = (op.input("y") for op in main.body.ops if op.kind in ("matmul", "mul"))
    products = batch_size * max((w.size or 0 for w in weights if w), default=0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    load_paddle().base.core.set_num_threads(max(min(products // _PRODUCTS_A_THREAD, cores or 1), 1))


def tuned(main: Program, device: str) -> Emulation:
    """As `for_device`, but a copy, since an evaluation is cut from the program as it was."""
    copier = Copier()
    runnable = for_device(copier.program(main), device)
    if device == "cpu":
        fuse_biases(runnable.program)
    return replace(runnable, values={v: runnable.values[c] for v, c in copier.values.items()})
