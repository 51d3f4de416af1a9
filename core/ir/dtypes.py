"""Element types, named as NumPy names them."""

FP32 = "float32"
FP16 = "float16"
BF16 = "bfloat16"

LOW = frozenset({FP16, BF16})
FLOATS = LOW | {FP32, "float64"}

SHORT = {FP32: "f32", FP16: "f16", BF16: "bf16", "float64": "f64"}

ITEM_SIZE = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int16": 2,
    FP16: 2,
    BF16: 2,
    "int32": 4,
    FP32: 4,
    "int64": 8,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}

LARGEST = {FP16: 65504.0, BF16: 3.3895313892515355e38}
SMALLEST_NORMAL = {FP16: 2.0**-14, BF16: 2.0**-126}
SMALLEST = {FP16: 2.0**-24, BF16: 2.0**-133}
ROUNDING_ERROR = {FP16: 2.0**-11, BF16: 2.0**-8}
