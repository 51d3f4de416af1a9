"""Which stage runs each op of the forward pass: by its device, by a region, or by default."""

from collections.abc import Collection, Iterable
from graphlib import TopologicalSorter

from ...amp.policy import region_members
from ...analysis.constants import constant_ops
from ...analysis.graph import TrainingGraph
from ...errors import InputError
from ...ir.dataflow import touched, upstream, with_blocks, written
from ...ir.model import Op, Program, Value
from ...options.convert import Region
from ..cut.owners import Owners, makers

_CPU = "cpu"
# These pool or pack the rows that were looked up, so that fewer tensors cross after them.
_PACKING = frozenset(
    """cast concat cvm flatten mean reshape sequence_pool squeeze stack sum unsqueeze""".split()  # noqa: SIM905
)
_BY_REGION = "Give ops a stage with a [[region]] in --config, or build them in a device_guard."


def named_stages(program: Program, regions: Iterable[Region]) -> dict[Op, int]:
    """The stage that a region gives each op. Call it before any pass renumbers the ops."""
    numbered = list(program.numbered())
    staged = ((region, region.stage) for region in regions if region.stage is not None)
    found = {op: stage for region, stage in staged for op in region_members(region, numbered)}
    # A loop or branch goes whole to the stage of an op within it.
    stages = {}
    for op in program.body.ops:
        for inner in with_blocks([op]):
            if inner in found:
                stages[op] = found[inner]
    return stages


def own_by_stage(
    program: Program, graph: TrainingGraph, tables: Collection[str], named: dict[Op, int]
) -> tuple[Owners, list[bool]]:
    """Returns the owners, and whether each stage is meant for a GPU.

    `tables` are those that are pulled by row. Their lookups are always in stage 0.
    """
    fixed, made_by = constant_ops(program), makers(program)
    ops = [op for op in graph.forward if op not in fixed and written(op)]
    sources = {op: [made_by[v] for v in touched(op) if made_by.get(v, op) is not op] for op in ops}
    lookups = [op for op in ops if op.kind == "embedding"]
    first = upstream(
        v for op in lookups if op.inputs["weight"][0].name in tables for v in op.results()
    )
    stages, devices = _by_device(ops, sources, first, graph)
    if chosen := {op: named[op] for op in ops if op in named and op not in first}:
        for op in ops:
            before = (stages.get(source, 0) for source in sources[op])
            stages[op] = 0 if op in first else chosen.get(op, max([stages[op], *before]))
    elif len(devices) == 1:
        stages = _after_lookups(program, ops, lookups)
    used = sorted({0, *stages.values()})
    if len(used) == 1:
        raise InputError("every op is in stage 0, so --heter has nowhere to cut.", _BY_REGION)
    if empty := sorted(set(range(max(chosen.values(), default=0))) - set(used)):
        raise InputError(f"no op is in stage {empty[0]}.", "Number the regions' stages in a row.")
    # A region may have taken all the ops of a device's stage.
    stages = {op: used.index(stage) for op, stage in stages.items()}
    on_cpu = {0}
    if len(devices) > 1:
        on_cpu = {stage for stage, device in enumerate(devices) if device == _CPU}
    inputs = [*program.feeds(), *(value for value in program.inputs if value.name in tables)]
    return Owners(stages, dict.fromkeys(inputs, 0)), [stage not in on_cpu for stage in used]


def _device(op: Op) -> str:
    return str(op.attrs.get("op_device") or _CPU)


def _by_device(
    ops: list[Op], sources: dict[Op, list[Op]], first: set[Op], graph: TrainingGraph
) -> tuple[dict[Op, int], list[str]]:
    """Each op's stage, and each stage's device.

    An op joins the earliest stage of its device that its operands have not passed already.
    `sources` are the ops that each op reads from, and `first` those that must be in stage 0.
    """
    of_loss = upstream(seed.loss for seed in graph.seeds)
    learned: set[Op] = set()
    for op in ops:
        if any(map(_is_weight, touched(op))) or not learned.isdisjoint(sources[op]):
            learned.add(op)
    leading = [op for op in ops if op in learned]
    devices = [_device(next((op for op in leading if op in first), (leading or ops)[0]))]
    # The stages from which each one is fed, at any distance.
    behind: list[set[int]] = [set()]
    stages: dict[Op, int] = {}
    for op in ops:
        fed_by = {0, *(stages[source] for source in sources[op] if source in stages)}
        passed = set[int]().union(*(behind[stage] for stage in fed_by))
        free = (n for n, device in enumerate(devices) if device == _device(op) and n not in passed)
        if op in first or (_device(op) == _CPU and op not in learned and fed_by == {0}):
            stage = 0
        elif op not in of_loss and not op.attrs.get("op_device"):
            stage = max(fed_by - passed)  # a metric is not worth a stage
        elif (stage := next(free, len(devices))) == len(devices):
            devices.append(_device(op))
            behind.append(set())
        stages[op] = stage
        for number, own in enumerate(behind):
            if number == stage or stage in own:
                own |= (fed_by | passed) - {stage}
    order = list(TopologicalSorter(dict(enumerate(behind))).static_order())
    return {op: order.index(stage) for op, stage in stages.items()}, [devices[n] for n in order]


def _is_weight(value: Value) -> bool:
    return value.cell.persistable and value.is_float


def _after_lookups(program: Program, ops: list[Op], lookups: list[Op]) -> dict[Op, int]:
    """The default: the lookups and what packs their rows in stage 0, and the rest in stage 1."""
    if not lookups:
        cause = "the program has no device_guard and no lookups, so --heter has nowhere to cut."
        raise InputError(cause, _BY_REGION)
    early = upstream(value for op in lookups for value in op.results())
    at_hand = {*program.feeds(), *(v for op in early | constant_ops(program) for v in op.results())}
    rows = {value for op in lookups for value in op.results()}
    for op in ops:
        read = op.operands()
        if op.kind in _PACKING and at_hand.issuperset(read) and not rows.isdisjoint(read):
            early.add(op)
            at_hand.update(op.results())
            rows.update(op.results())
    return {op: int(op not in early) for op in ops}
