"""Puts the numeric transforms of `--feature` in front of whatever reads their feeds."""

from ..ir.build import Builder
from ..ir.conventions import conventions
from ..ir.dtypes import FP32
from ..ir.edit import rewire
from ..ir.model import FEATURE_SCOPE, Program, Value
from ..options.transforms import LOWEST_BOUNDARY, Bucket, Log1p, Transforms
from .pipeline import TrainingProgram

_INT = "int64"


def add_features(training: TrainingProgram) -> None:
    add_feature_ops(training.main, training.transforms)
    training.invalidate()


def add_feature_ops(program: Program, transforms: Transforms) -> None:
    """A feed keeps its name and its shape. One that is bucketed becomes float32."""
    builder, transformed = Builder(program, scope=FEATURE_SCOPE), {}
    with builder.into([]) as added:
        for feed in program.feeds():
            transform = transforms.get(feed.name)
            if isinstance(transform, Log1p):
                transformed[feed] = _signed_log1p(builder, feed)
            elif isinstance(transform, Bucket):
                transformed[feed] = _bucketed(builder, feed, transform)
    ops = program.body.ops
    rewire(ops, transformed)
    first = max((place + 1 for place, op in enumerate(ops) if op.kind == "feed"), default=0)
    ops[first:first] = added


def _signed_log1p(builder: Builder, feed: Value) -> Value:
    """In ops that every runtime has. OpenVINO reads no log1p or sign from a ProgramDesc."""
    above, below = (
        builder.call("log", x=builder.scale(builder.call("relu", x=side), bias=1.0))
        for side in (feed, builder.scale(feed, -1.0))
    )
    return builder.call("subtract", feed.like(builder.cell(f"{feed.name}.log1p")), x=above, y=below)


def _bucketed(builder: Builder, feed: Value, bucket: Bucket) -> Value:
    """Compares each number with every boundary, and counts."""
    wanted, feed.dtype = str(feed.dtype), FP32
    shape, boundaries = feed.shape or (), list(bucket.boundaries)
    if bucket.padding is not None and bucket.padding <= len(boundaries):
        # A boundary that stands twice makes the count skip one.
        boundaries.insert(bucket.padding, [LOWEST_BOUNDARY, *boundaries][bucket.padding])

    def new(dtype: str, *more: int) -> Value:
        return builder.value(f"{feed.name}.bucket", dtype, (*shape, *more))

    def like_feed(dtype: str) -> Value:
        return feed.like(builder.cell(f"{feed.name}.bucket"), dtype)

    count = len(boundaries)
    column = builder.call("unsqueeze", new(FP32, 1), x=feed, axis=[len(shape)])
    edges = _constant(builder, boundaries)
    is_reached = builder.call("greater_equal", new("bool", count), x=column, y=edges)
    steps = builder.cast(is_reached, _INT, new(_INT, count))
    ids = builder.call(
        "sum", new(_INT), x=steps, axis=[len(shape)], keepdim=False, **_dtype(builder)
    )
    if bucket.padding or feed.lod_level:
        # A missing number has reached no boundary. A sum has its first operand's offsets.
        lowest = builder.full(LOWEST_BOUNDARY)
        is_missing = builder.call("less_than", like_feed("bool"), x=feed, y=lowest)
        missing = builder.cast(is_missing, _INT, like_feed(_INT))
        padding = builder.call("multiply", x=missing, y=builder.full(bucket.padding or 0, _INT))
        ids = builder.call("add", like_feed(_INT), x=padding, y=ids)
    return ids if wanted == _INT else builder.cast(ids, wanted, like_feed(wanted))


def _dtype(builder: Builder) -> dict[str, str]:
    """Only PIR's sum states the dtype of its result."""
    return {} if conventions(builder.program).declares_variables else {"dtype": _INT}


def _constant(builder: Builder, numbers: list[float]) -> Value:
    out = builder.value("ampify.boundaries", FP32, (len(numbers),))
    name = "fp32_values" if conventions(builder.program).declares_variables else "values"
    builder.op("assign_value", {"out": out}, shape=out.shape, dtype=FP32, **{name: numbers})
    return out
