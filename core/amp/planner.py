"""Makes the plan: rules keep ops in fp32, low precision spreads, trimming saves casts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..ir.conventions import conventions
from ..ir.dataflow import Groups, with_blocks
from ..ir.dtypes import FLOATS, FP32, LOW
from ..ir.model import Op, Program, Value
from ..ir.ports import CARRIERS, category, compute_outputs, has_trait, is_gradient
from ..options.convert import PrecisionOptions, Region
from ..targets import target_named
from . import fusing, rules
from .costs import cast_warnings
from .flow import Flow, is_retargetable
from .hazards import WORST_CASE_CODES, ForwardPass, Hazards
from .plan import Context, Plan, Reason
from .policy import Setting, settings
from .propagation import (
    Assignment,
    Precision,
    bind,
    follow_readers,
    propagate,
    read_in_fp32,
    reads_fp32,
)
from .storage import plan_storage
from .trimming import trim

_CONVERTED = Reason("converted", "an earlier conversion left it in float32")
_OWN_CAST = Reason("own-cast", "it is one of the model's own casts")


def make_plan(program: Program, options: PrecisionOptions, context: Context) -> Plan:
    """`options` must be resolved."""
    op_settings, warnings = settings(program, options)
    target = target_named(options.target)
    plan = Plan(
        target, program.format, options.dtype, keeps_io=options.keep_io_types, warnings=warnings
    )
    groups = Groups(program)
    backward = set(context.backward)
    fusions = [] if backward else list(target.fusions(program, options.dtype, context.stores_low))
    plan.low_ports.update(port for f in filter(fusing.has_say, fusions) for port in f.low_ports)
    ops = list(program.walk())
    forward_ops = [op for op in ops if op not in backward]
    forward = Flow(forward_ops, groups, plan.role)
    whole = Flow(ops, groups, plan.role) if backward else forward

    outputs = _outputs(program, context)
    pinned = {*context.pinned, *_opaque_values(program)}
    values = program.values()
    pinned.update(v for v in values if v.cell.persistable and v.producer is not None)
    if options.keep_io_types:
        # PIR names an output in its fetch op, so that the tensor itself is free to change.
        is_named = conventions(program).declares_variables
        pinned.update(v for v in outputs if is_named or not groups.is_shared(v))
        whole.wanted_as_is.update(map(groups.leader, outputs))
    feeds = {groups.leader(value) for value in program.feeds()} if options.keep_io_types else set()
    fixed = {groups.leader(v) for v in (*pinned, *_unchangeable(program, context))} | feeds

    is_all_fp32 = {value.dtype for value in values} & FLOATS <= {FP32}
    purpose = rules.Purpose(target, options.dtype, program.format, bool(backward), is_all_fp32)
    leaving = set(map(groups.leader, outputs))
    ranked = leaving if options.keep_io_types and not backward else set()
    forward_pass = ForwardPass(
        forward_ops,
        forward,
        options.dtype,
        context.peaks,
        leaving,
        ranked,
        context.weights,
        target.computes_low,
    )
    hazards = Hazards(forward_pass)
    if not target.computes_low:
        found = hazards.reasons(op_settings)
        plan_storage(
            plan, program, _chosen(program, op_settings, purpose), found, fixed, context.peaks
        )
        # A split stores nothing low: it only sends so.
        plan.warnings.extend([] if backward else _warnings(plan, op_settings, options))
        return plan

    def keep(chosen: Mapping[Op, Setting]) -> dict[Op, Reason]:
        ruled = _ruled(program, whole, chosen, purpose, context)
        return hazards.reasons(chosen) | hazards.behind(ruled)

    op_settings, kept = fusing.settle(fusions, op_settings, keep, fixed)
    ruled = dict(kept)

    assignment = Assignment(forward, options.dtype, op_settings, kept, fixed)
    propagate(assignment, feeds)
    trim(assignment, ruled)
    if backward:
        assignment.flow = whole
        _propagate_backward(assignment, backward, context.forward_of)

    plan.low_ops = set(assignment.low)
    plan.reasons = {op: assignment.low.get(op) or assignment.kept[op] for op in whole.ops}
    # In the program's order, in which memory is read much faster than in a set's.
    for node in {**whole.writers, **whole.readers}:
        if node.dtype == FP32 and assignment.is_stored_low(node):
            plan.low_values.update(groups.members(node))
    plan.swapped = {op for f in fusions if f.is_avoided_by_swap for op in f.ops} & plan.low_ops
    fusing.report_fusions(plan, fusions, ruled)
    _note_switches(plan, program)
    if not backward:
        plan.warnings.extend(cast_warnings(plan, whole, context))
    plan.warnings.extend(_warnings(plan, op_settings, options))
    return plan


def overruling_worst_cases(
    program: Program, options: PrecisionOptions, context: Context
) -> PrecisionOptions:
    """For a conversion with data, on which these layers are measured like any other."""
    reasons = make_plan(program, options, context).reasons
    bounded: dict[str, list[str]] = defaultdict(list)
    for op, number in program.numbered().items():
        if has_trait(op, "contraction") and op in reasons and reasons[op].code in WORST_CASE_CODES:
            bounded[op.type].append(str(number))
    reason = "it could go wrong on some data, but not on the inputs"
    regions = [Region(ops=",".join(n), white_list=(t,), reason=reason) for t, n in bounded.items()]
    return replace(options, region=(*options.region, *regions))


def is_converted(program: Program) -> bool:
    """Whether ampify has put casts to or from low precision into this program."""
    casts = (op for op in program.walk() if op.kind == "cast" and op.added)
    return any(value.dtype in LOW for op in casts for value in (*op.operands(), *op.results()))


def _outputs(program: Program, context: Context) -> list[Value]:
    """The fetched values or, in a program saved without fetch ops, the results left unread."""
    fetched = [value for _, value in program.fetches()]
    if fetched or context.backward:
        return fetched
    read = {value for op in program.walk() for value in op.operands()}
    results = (op.results() if op.blocks else compute_outputs(op) for op in program.body.ops)
    return [value for values in results for value in values if value not in read]


def _opaque_owners(program: Program) -> list[Op]:
    """The ops whose blocks are no plain loop or branch."""
    return [op for op in program.walk() if op.blocks and op.kind not in ("while", "if")]


def _opaque_values(program: Program) -> Iterator[Value]:
    for op in with_blocks(_opaque_owners(program)):
        yield from (*op.operands(), *op.results())


def _unchangeable(program: Program, context: Context) -> Iterator[Value]:
    feeds = set(program.feeds())
    for value in program.inputs:
        is_weight = value.cell.persistable and context.stores_low
        if not (is_weight or value in feeds or value.form == "array"):
            yield value


def _ruled(
    program: Program,
    flow: Flow,
    op_settings: Mapping[Op, Setting],
    purpose: rules.Purpose,
    context: Context,
) -> dict[Op, Reason]:
    kept = dict(context.kept)
    for owner in _opaque_owners(program):
        for op in (op for block in owner.blocks for op in block.walk()):
            kept.setdefault(op, Reason("unknown-op", f"it runs inside {owner.type}"))
    converted = is_converted(program)
    for op in flow.ops:
        if op in kept:
            continue
        partner = context.forward_of.get(op)
        if op.kind == "cast" and not is_retargetable(op):
            kept[op] = _OWN_CAST
        elif partner is not None:
            # A pair runs in one precision, so what the gradient op lacks holds back its partner.
            for rule in (rules.other_dtype, rules.unknown_op, rules.missing_kernel):
                if reason := rule(op, op_settings[op], purpose):
                    kept[op] = reason
                    kept.setdefault(partner, reason)
                    break
        elif reason := rules.reason_to_keep(op, op_settings[op], purpose):
            kept[op] = reason
        elif converted:
            kept[op] = _CONVERTED
        elif is_gradient(op):
            kept[op] = Reason("unpaired", f"the forward op of this {op.type} was not found")
        elif category(op) == "structure" and op.kind not in CARRIERS and op.kind != "cast":
            kept[op] = Reason("fp32-only", f"{op.type} shows or hands on a tensor as it is")
    return kept


def _chosen(
    program: Program, op_settings: Mapping[Op, Setting], purpose: rules.Purpose
) -> dict[Op, Reason]:
    """The ops that the options keep in fp32, whatever the target could do with them."""
    if is_converted(program):
        return dict.fromkeys(op_settings, _CONVERTED)
    return {
        op: reason
        for op, setting in op_settings.items()
        for rule in (rules.user_choice, rules.level_zero)
        if (reason := rule(op, setting, purpose))
    }


def _propagate_backward(
    assignment: Assignment, backward: set[Op], forward_of: Mapping[Op, Op]
) -> None:
    flow, constants = assignment.flow, dict[Op, None]()
    for op in (op for op in flow.ops if op in backward and op not in assignment.kept):
        sources = flow.sources[op]
        if partner := forward_of.get(op):
            if partner in assignment.low:
                assignment.low[op] = Reason(
                    "gradient", f"its forward op runs in {assignment.dtype}"
                )
            else:
                assignment.keep(op, Reason("gradient", "its forward op runs in float32", partner))
        elif not sources:
            constants[op] = None
        elif high := [
            n for n in sources if n.producer not in assignment.low and n.producer not in constants
        ]:
            assignment.keep(op, reads_fp32(high[0]))
        elif not all(map(assignment.can_change, flow.outputs[op])):
            assignment.keep(op, read_in_fp32(op, assignment))
        else:
            assignment.low[op] = Reason("follows", f"it reads only {assignment.dtype} tensors")
    precisions: dict[Value, Precision] = {}
    for op in constants:
        follow_readers(op, assignment, precisions)
    bind(assignment)


def _note_switches(plan: Plan, program: Program) -> None:
    counts = Counter[tuple[str, str]]()
    for op in filter(plan.low_ops.__contains__, program.walk()):
        for name, why in plan.target.switches(op, program.format, plan.dtype).items():
            reason = plan.reasons[op]
            plan.reasons[op] = Reason(reason.code, f"{reason.text}; {name} was set, since {why}")
            counts[name, why] += 1
    plan.notes += [
        f"{name} was set on {n} ops: for each, {why}" for (name, why), n in counts.items()
    ]


def _warnings(
    plan: Plan, op_settings: Mapping[Op, Setting], options: PrecisionOptions
) -> list[str]:
    if _CONVERTED in plan.reasons.values():
        return [
            "this program was converted before, and is left as it is; "
            "to change its precision, convert the original"
        ]
    refused = {
        op.type: reason.text
        for op, reason in plan.reasons.items()
        if op_settings[op].listed == "white" and op not in plan.low_ops and reason.code != "level"
        if op_settings[op].why_listed is None
    }
    warnings = [
        f"{name} is on your white list, but stays float32: {why}" for name, why in refused.items()
    ]
    if not plan.low_ops and options.level != "O0":
        warnings.append(f"nothing was lowered to {plan.dtype}; the report gives each op's reason")
    return warnings
