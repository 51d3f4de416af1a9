"""What is known of each op, as data: its ports, its class and its GPU kernels."""

from .signatures import (
    DescSignature,
    PirSignature,
    Port,
    desc_signature,
    desc_type,
    has_kernel,
    needs_cudnn,
    pir_name,
    pir_signature,
)
from .specs import OpSpec, known_names, spec

__all__ = [
    "DescSignature",
    "OpSpec",
    "PirSignature",
    "Port",
    "desc_signature",
    "desc_type",
    "has_kernel",
    "known_names",
    "needs_cudnn",
    "pir_name",
    "pir_signature",
    "spec",
]
