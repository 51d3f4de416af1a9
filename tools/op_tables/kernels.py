"""Which float dtypes an op has a GPU kernel for."""

import re
from typing import Any

DTYPES = ("float32", "float16", "bfloat16")
FLUID_KEY = re.compile(r"data_type\[(.*?)\].*Place\(gpu.*library_type\[(\w+)\]")
Keys = set[tuple[str, str]]  # (backend, dtype)


def summary(keys: Keys) -> dict[str, list[str]]:
    found = [dtype for dtype in DTYPES if dtype in {key[1] for key in keys}]
    plain = {dtype for backend, dtype in keys if backend != "GPUDNN"}
    return {"kernels": found, "cudnn_only": [dtype for dtype in found if dtype not in plain]}


class Kernels:
    def __init__(self, gpu: Any, new: Any, legacy: list[list[str]], fixes: dict[str, Any]):
        self.phi = {name: {(b, d) for b, d in keys} for name, keys in gpu["kernels"].items()}
        self.phi |= {name: {("GPU", dtype) for dtype in DTYPES} for name in fixes["newer_kernels"]}
        self.fluid = gpu["fluid_kernels"]
        self.kernel_names = {t: op["kernel"] for t, op in {**new["ops"], **gpu["ops"]}.items()}
        self.desc_types = {fields[2]: fields[1] for fields in legacy if fields[0] == "op"}
        self.stand_ins = fixes["kernels"]

    def _desc_keys(self, op_type: str) -> Keys:
        name = self.stand_ins.get(op_type, self.kernel_names.get(op_type, op_type))
        if name not in self.phi and name != "deprecated":
            name = op_type
        keys = self.phi.get(name, set())
        # The op's attributes choose between a kernel and its raw form, so both must exist.
        if raw := self.phi.get(f"{name}_raw"):
            keys = keys & raw if keys else raw
        for key in filter(None, map(FLUID_KEY.search, self.fluid.get(op_type, ()))):
            dtype = key[1].rpartition(":")[2]
            backend = "GPUDNN" if key[2] == "CUDNN" else "GPU"
            keys = keys | {(backend, "float32" if dtype == "float" else dtype)}
        return keys

    def of_desc(self, op_type: str) -> dict[str, list[str]]:
        return summary(self._desc_keys(op_type))

    def of_pir(self, name: str, kernel: str) -> dict[str, list[str]]:
        kernel = self.stand_ins.get(name.removesuffix("_"), kernel)
        if kernel in self.phi:
            return summary(self.phi[kernel])
        # Kernels such as legacy_matmul were still registered under their ProgramDesc type.
        return self.of_desc(self.desc_types.get(name, kernel))
