"""Gives each client the program's own update, and the servers the average and the remote tables."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from msgspec import structs

from ...errors import InputError, did_you_mean, listed
from ...ir.dataflow import written
from ...ir.model import Program
from ...options.convert import FederationOptions, SplitOptions
from ...passes.pipeline import TrainingProgram
from ..placement import Shard
from ..plan import LOCAL, TRAINER, Placement, SplitPlan, server_role
from ..servers.planner import AnalysedMain, prepare, split_prepared, update_programs, whole_on
from ..servers.server_programs import merge_program
from ..split import Outcome
from ..startup_parts import Startup
from .federated_plan import REMOTE, FederatedPlan, Federation
from .federated_split import FederatedSplit


def split_federated(trainings: Sequence[TrainingProgram], options: SplitOptions) -> Outcome:
    for training in trainings:
        prepare(training)
    return split_prepared(trainings, options, arrange=partial(_federate, options.federation))


def _federate(
    options: FederationOptions, plain: SplitPlan, mains: list[AnalysedMain], startup: Startup
) -> FederatedSplit:
    plan = _plan(plain, mains, options)
    local = plan.federation.local
    whole = {n: s for p in local if not p.hashing for s in p.shards for n in (p.name, *p.state)}
    shapes = {p.name: p.stored_shape(p.shards[0]) for p in local}
    own = update_programs(mains, shapes, startup, whole, keeps_scale=True)
    files = {plan.file(TRAINER, LOCAL + stem, task): p for (stem, task), p in own.items()}
    counters: dict[str, None] = {}
    for server in range(plan.servers):
        for (stem, task), program in _on_server(plan, server, mains, startup).items():
            files[plan.file(server_role(server), stem, task)] = program
            if stem == f"{REMOTE}main":
                counters |= dict.fromkeys(_counters(program, own["main", task]))
    federation = structs.replace(plan.federation, counters=tuple(counters))
    mains[0].training.notes += _notes(plan)
    return FederatedSplit(structs.replace(plan, federation=federation), files)


def _plan(plain: SplitPlan, mains: list[AnalysedMain], options: FederationOptions) -> FederatedPlan:
    placed = [parameter.name for parameter in plain.parameters]
    updated = {name for main in mains for name in main.update.stored()}
    inputs = (value for main in mains for value in main.program.inputs if value.cell.persistable)
    # Beside the parameters, a client may keep such tensors as batch norm's statistics to itself.
    others = [value.name for value in inputs if value.name not in updated]
    private = _matching("--private", options.private or (), [*dict.fromkeys((*placed, *others))])
    tables = [parameter.name for parameter in plain.parameters if parameter.sparse]
    globs = options.remote_tables or ()
    remote = _matching("--remote-tables", globs, tables, "table that is looked up with sparse=True")
    if both := [name for name in private if name in remote]:
        cause = f"{both[0]} matches both --private and --remote-tables."
        raise InputError(cause, "It stays either on the clients or on the servers.")
    if all(name in private for main in mains for name in main.update.parameters):
        cause = "--private matches every trained parameter, so the clients would share nothing."
        raise InputError(cause, "Name only what each client keeps to itself.")
    local = [p for p in plain.parameters if p.name not in remote]
    federation = Federation(
        local=tuple(_on_client(p, p.name in private) for p in local),
        private=tuple(private),
        counters=(),
        clients_per_round=options.clients_per_round or plain.trainers,
    )
    on_servers = (p if p.name in remote else _bare(p, p.name in private) for p in plain.parameters)
    fields = structs.asdict(structs.replace(plain, parameters=tuple(on_servers)))
    return FederatedPlan(**fields, federation=federation)


def _matching(
    flag: str, globs: Sequence[str], names: Sequence[str], kind: str = "parameter"
) -> list[str]:
    """A glob that matches nothing is refused: a slip in `--private` would send what it named."""
    found = {g: [name for name in names if name == g or fnmatchcase(name, g)] for g in globs}
    for glob in (glob for glob in globs if not found[glob]):
        known = f"The program has {listed(names)}." if names else "The program has none."
        raise InputError(f"{flag} {glob} matches no {kind}.", did_you_mean(glob, names) + known)
    matched = set[str]().union(*found.values())
    return [name for name in names if name in matched]


def _on_client(parameter: Placement, is_private: bool) -> Placement:
    """Which keys of an averaged hash table get a row is for the servers to say."""
    hashing = parameter.hashing
    if hashing and not is_private:
        hashing = structs.replace(hashing, admit_count=1, admit_probability=1.0)
    return structs.replace(whole_on(0, parameter), hashing=hashing)


def _bare(parameter: Placement, is_private: bool) -> Placement:
    """As the servers have it: without an optimizer, or not at all."""
    hashing = parameter.hashing and structs.replace(parameter.hashing, fills=(), is_by_row=True)
    shards = () if is_private else parameter.shards
    return structs.replace(parameter, state=(), shards=shards, hashing=hashing)


def _on_server(
    plan: FederatedPlan,
    server: int,
    mains: list[AnalysedMain],
    startup: Startup,
) -> dict[tuple[str, int], Program]:
    trained = {name: value for main in mains for name, value in main.update.parameters.items()}

    def held(parameters: Sequence[Placement]) -> list[tuple[Placement, Shard]]:
        return [(p, shard) for p in parameters if (shard := p.shard_on(server))]

    averaged, remote = (
        {p.name: p.stored_shape(shard) for p, shard in held(each) if p.name in trained}
        for each in (plan.averaged, plan.remote)
    )
    wanted = {n: s for p, s in held(plan.parameters) if not p.hashing for n in (p.name, *p.state)}
    tables = {parameter.name for parameter in plan.parameters if parameter.sparse}
    programs = {("main", 0): merge_program(mains[0].program, trained, averaged, tables)}
    if not plan.remote:
        return programs | {("startup", 0): startup.part(wanted)}
    updates = update_programs(mains, remote, startup, wanted, keeps_scale=False)
    programs["startup", 0] = updates.pop(("startup", 0))
    return programs | {(REMOTE + stem, task): program for (stem, task), program in updates.items()}


def _counters(remote: Program, local: Program) -> Iterator[str]:
    """What both updates change belongs to no parameter."""
    theirs, ours = (
        {value.name for op in program.walk() for value in written(op) if value.cell.persistable}
        for program in (remote, local)
    )
    yield from sorted(theirs & ours)


def _notes(plan: FederatedPlan) -> Iterator[str]:
    if private := plan.federation.private:
        yield f"each client keeps its own {listed(private)}"
    yield "nothing is encrypted, and what a client sends can leak its data"
