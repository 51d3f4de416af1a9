"""Gives each client the program's own update, and the servers the average and the remote tables."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import structs

from ...errors import InputError, did_you_mean, listed
from ...ir.dataflow import written
from ...ir.model import Program
from ...options.convert import FederationOptions, SplitOptions
from ...passes.pipeline import TrainingProgram
from ..placement import Placement, hash_tables_of
from ..plan import LOCAL, TRAINER, ProgramKey, SplitPlan, server_role
from ..servers.draft import AnalysedMain, SplitDraft, shapes_on, shards_made_on
from ..servers.plain_update import prepare
from ..split import PlannedSplit
from .federated_plan import REMOTE, ClientLayout, FederatedPlan
from .federated_split import FederatedSplit


def split_federated(trainings: Sequence[TrainingProgram], options: SplitOptions) -> PlannedSplit:
    for training in trainings:
        prepare(training)
    draft = SplitDraft(trainings, options)
    placed = draft.plan("federated", options.servers or 1, options.trainers)
    plan = _plan(placed, draft.mains, options.federation)

    # A client holds each of its parameters whole, as the one shard of a server 0 of its own.
    local = plan.federation.local
    on_client = draft.update_programs(
        shapes_on(0, local), shards_made_on(0, local), keeps_scale=True
    )
    files = plan.filed(TRAINER, on_client, LOCAL)
    counters: dict[str, None] = {}
    for server in range(plan.servers):
        programs = _on_server(draft, plan, server)
        files |= plan.filed(server_role(server), programs)
        for (stem, task), program in programs.items():
            if stem == f"{REMOTE}main":
                counters |= dict.fromkeys(_counters(program, on_client["main", task]))
    federation = structs.replace(plan.federation, counters=tuple(counters))
    plan = structs.replace(plan, federation=federation)
    draft.notes += _notes(plan)
    return draft.finish(FederatedSplit(plan, files), narrows=False)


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
    federation = ClientLayout(
        local=tuple(_on_client(p, p.name in private) for p in local),
        private=tuple(private),
        counters=(),
        clients_per_round=options.clients_per_round or plain.trainers,
    )
    on_servers = (
        p if p.name in remote else _on_servers(p, p.name in private) for p in plain.parameters
    )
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
    return structs.replace(parameter.whole_on(0), hashing=hashing)


def _on_servers(parameter: Placement, is_private: bool) -> Placement:
    """As the servers have it: without an optimizer, or not at all."""
    hashing = parameter.hashing and structs.replace(parameter.hashing, fills=(), is_by_row=True)
    shards = () if is_private else parameter.shards
    return structs.replace(parameter, state=(), shards=shards, hashing=hashing)


def _on_server(draft: SplitDraft, plan: FederatedPlan, server: int) -> dict[ProgramKey, Program]:
    """Its main program adds the clients' average change, and others update the remote tables."""
    averaged = shapes_on(server, (p for p in plan.averaged if p.name in draft.trained))
    remote = shapes_on(server, (p for p in plan.remote if p.name in draft.trained))
    shards = shards_made_on(server, plan.parameters)
    programs = {("main", 0): draft.merge_program(averaged)}
    if not plan.remote:
        return programs | {("startup", 0): draft.startup.part(shards)}
    updates = draft.update_programs(remote, shards, keeps_scale=False)
    programs["startup", 0] = updates.pop(("startup", 0))
    return programs | {(REMOTE + stem, task): program for (stem, task), program in updates.items()}


def _counters(remote: Program, local: Program) -> Iterator[str]:
    """What both updates change, such as a schedule's step counter, belongs to no parameter."""
    theirs, ours = (
        {value.name for op in program.walk() for value in written(op) if value.cell.persistable}
        for program in (remote, local)
    )
    yield from sorted(theirs & ours)


def _notes(plan: FederatedPlan) -> Iterator[str]:
    if private := plan.federation.private:
        yield f"each client keeps its own {listed(private)}"
    if showing := [p.name for p in (*plan.remote, *hash_tables_of(plan.averaged))]:
        yield (
            f"this split runs only as a trial in one command: {listed(showing)} would show the "
            "server each client's ids"
        )
