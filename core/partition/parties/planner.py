"""Plans a split between parties, which hold different columns of the same samples.

Each party is one process, and the server of its own parameters.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from ...analysis.reduction import loss_reduction
from ...errors import InputError
from ...ir.build import Builder
from ...ir.conventions import conventions
from ...ir.model import Program
from ...options.convert import SplitOptions
from ...passes.pipeline import TrainingProgram
from ..cut.cut_split import CutSplit
from ..cut.cutting import CutRequest, PartRequest, cut_trainer
from ..cut.owners import Owners, own_backward
from ..servers.draft import SplitDraft
from ..servers.plain_update import prepare
from ..servers.planner import server_programs
from ..servers.server_split import ServerSplit
from ..split import PlannedSplit
from .party_ops import own_by_party

# The first pairs parameters with gradients, and the second quotes the model's source.
_REVEALING_ATTRS = ("op_role_var", "op_callstack")


def split_between_parties(
    trainings: Sequence[TrainingProgram], options: SplitOptions
) -> PlannedSplit:
    (training,) = trainings
    prepare(training)
    program, graph = training.main, training.graph
    reduction = loss_reduction(program, graph.seeds[0].loss)
    owners, names = own_by_party(program, graph, options.cut.party or ())
    homes = _homes(owners, training.startup)
    own_backward(program, graph, owners)

    draft = SplitDraft(trainings, options)
    plan = draft.plan("sync", servers=len(names), trainers=1, homes=homes)
    servers = ServerSplit(plan, server_programs(draft, plan))
    # A party's gradients never leave its process, so nothing is gained by narrowing them.
    uncut = draft.finish(servers, narrows=False, checks_overflow=False)

    parties = [PartRequest(f"party-{name}", workers=1, takes_gpu=True) for name in names]
    request = CutRequest(
        "party", parties, owners, graph.seeds, options.cut.micro_batches or 1, reduction
    )
    split = cut_trainer(training, uncut.split, request)
    _hide_foreign_names(split)
    training.notes.append(
        "give each party its own folder alone; the one with the label sees the others' activations"
    )
    if split.plan.tasks[0].norms:
        training.notes.append(
            "for the global norm, the parties also share the norms of their gradients"
        )
    return uncut._replace(split=split)


def _homes(owners: Owners, startup: Program) -> dict[str, int]:
    """A parameter that no op reads, as an LSTM's fused one, goes with those that it is made of."""
    homes = {value.name: role for value, role in owners.inputs.items() if value.cell.persistable}
    for op in startup.body.ops:
        stored = [v.name for v in (*op.operands(), *op.results()) if v.cell.persistable]
        if roles := [homes[name] for name in stored if name in homes]:
            homes = dict.fromkeys(stored, roles[0]) | homes
    return homes


def _hide_foreign_names(split: CutSplit) -> None:
    """Takes out of each party's programs every name that is another party's."""
    plan, mains = split.plan, split.mains_of_parts()
    if not conventions(mains[0]).declares_variables:
        return  # PIR names only feeds and stored tensors, which the cut has shared out already
    for part, main in zip(plan.cut.parts, mains, strict=True):
        received = (c for c in plan.cut.crossings if c.target == part.name and not c.is_gradient)
        _rename(main, {_stem(c.tensor): c.name for c in received})
        for program in split.programs_of(part.name).values():
            _strip(program)


def _stem(name: str) -> str:
    return name.removesuffix(".f16").removesuffix(".bf16")


def _rename(program: Program, foreign: dict[str, str]) -> None:
    """A tensor's gradients and casts are named after it."""
    builder = Builder(program)
    for cell in {value.cell: None for value in program.values() if not value.cell.persistable}:
        for name, neutral in foreign.items():
            if cell.name == name or cell.name.startswith((f"{name}@", f"{name}.")):
                cell.name = builder.cell(neutral + cell.name.removeprefix(name)).name
                break


def _strip(program: Program) -> None:
    if any(op.blocks and op.type.endswith("_grad") for op in program.walk()):
        raise InputError(
            "a loop or branch has a gradient, which needs the variables of every party declared.",
            "Save the program as one without such a loop, or convert it without --party.",
        )
    # The source declares every variable of the whole program.
    program.source = None
    for op in program.walk():
        if op.source:
            op.source = replace(op.source, attrs=dict.fromkeys(_REVEALING_ATTRS) | op.source.attrs)
        op.attrs = {name: held for name, held in op.attrs.items() if name not in _REVEALING_ATTRS}
