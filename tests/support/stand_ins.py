"""Seeded weights for corpus programs that come without any."""

import math
import shutil

import numpy as np

from ampify.core.formats.programs import read_program
from ampify.core.formats.tensors import encode_tensor

from .paths import MANIFEST, corpus_program


def stand_in_weights(program):
    random = np.random.default_rng(0)
    variances = {v.name for op in program.walk() for v in op.inputs.get("variance", ())}
    weights = {}
    for name, value in sorted(program.persistables().items()):
        shape = [max(dim, 1) for dim in value.shape]
        if name in variances or math.prod(shape) == 1:
            data = random.uniform(0.8, 1.2, shape)
        else:
            fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:]) if shape[1:] else 4
            data = random.normal(0, fan_in**-0.5, shape)
        weights[name] = data.astype(value.dtype)
    return weights


def corpus_model(name, scratch):
    """The corpus program's path: in a copy under `scratch` if it needs stand-in weights."""
    path = corpus_program(name)
    if MANIFEST[name]["weights"] != "absent":
        return path
    copy = shutil.copytree(path.parent, scratch / name, copy_function=shutil.copyfile)
    copy.chmod(0o755)
    tensors = map(encode_tensor, stand_in_weights(read_program(path)).values())
    (copy / path.name).with_suffix(".pdiparams").write_bytes(b"".join(tensors))
    return copy / path.name
