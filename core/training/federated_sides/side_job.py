"""`train` as one side of a federation, its server or a client: the common driver, over TLS."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace

from ...data.data_files import CLIENT
from ...data.position import Position, Tracked
from ...data.schema import Schema
from ...data.sources import BatchSource
from ...errors import InputError, RunError, listed
from ...execution.stopping import stop_request
from ...options.train import TrainOptions
from ...partition.federated.federated_split import FederatedSplit
from ...partition.placement import hash_tables_of
from ...progress import Progress
from ..driver import Driver
from ..hosts.certificates import Credentials
from ..hosts.host import OneProcess
from ..job import DataRequest, Job, StartingState, Workload
from ..result import TrainResult
from ..strategies.federated.averaging import Participation, describe_federation
from ..strategies.federated.federation import Federation, Unshared
from ..strategies.strategy import Deployment, Strategy
from .client_side import MaskedRounds, RepeatedBatches, ServerConnection
from .round_messages import SERVER, RoundsHello, SharedSettings, SharedTensors, client_name
from .server_side import ClientConnections, SecureAveraging

# A masked update has 8 bytes for each value, and a message has at most 4 GiB.
_MOST_VALUES = 2**28
# What the server's checkpoints record in place of --data.
_ON_CLIENTS = ("the clients' data",)


def train_side(split: FederatedSplit, options: TrainOptions, progress: Progress) -> TrainResult:
    """The server is the side that listens."""
    shared = SharedTensors(split)
    _check_split(split, shared, options)
    train = _train_server if options.connection.listen else _train_client
    return train(split, shared, options, progress)


def _check_split(split: FederatedSplit, shared: SharedTensors, options: TrainOptions) -> None:
    """Refuses what would show the server more than a sum."""
    plan, fewest = split.plan, options.clients.min_clients
    if remote := [table.name for table in plan.remote]:
        raise InputError(
            f"each step would show the server a client's ids and gradients of {listed(remote)}, "
            "which it keeps as --remote-tables.",
            "Convert without --remote-tables, so that the tables are averaged, or with --private.",
        )
    if hashed := [table.name for table in hash_tables_of(plan.averaged)]:
        raise InputError(
            f"a client would show the server its keys of {listed(hashed)}, since a hash table has "
            "rows only for the keys in use.",
            "Convert without --hash-tables, so that the whole table is summed, or with --private.",
        )
    if shared.length > _MOST_VALUES:
        raise InputError(
            f"the clients share {shared.length:,} values, and a secure sum takes {_MOST_VALUES:,}.",
            "Make the largest tables smaller, or convert with --private for them.",
        )
    if plan.trainers < fewest:
        cause = f"a sum needs {fewest} clients, and this split has {plan.trainers}."
        raise InputError(cause, "Convert with more --trainers, or lower --min-clients.")
    if (options.evaluation.eval_every or 0) % (plan.k_steps or 1):
        cause = f"--eval-every must fall between rounds, which have {plan.k_steps} steps."
        raise InputError(cause, f"Give a multiple of {plan.k_steps}.")


class _NoSamples(BatchSource):
    """The server's training data."""

    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        return iter(())

    def position(self, cursors: object) -> Position:
        return Position()

    def resumed(self, position: Position) -> "_NoSamples":
        return self


def _describe_server(split: FederatedSplit, device: str, clients: ClientConnections) -> Job:
    """It stores nothing private, and no state of the clients' optimizers."""
    job, plan = describe_federation(split, device), split.plan
    own = {*(p.name for p in plan.averaged), *split.on_trainers()} - {*plan.federation.private}
    tensors = replace(
        job.tensors,
        stored={name: value for name, value in job.tensors.stored.items() if name in own},
        parameter_names=[name for name in job.tensors.parameter_names if name in own],
        weights=plan.averaged,
        hash_tables=[],
    )

    def open_data(request: DataRequest) -> BatchSource:
        if request.flag == "--eval-data":
            return job.open_data(request)
        schema = Schema.of(job.inputs.feeds, {}, job.main)
        return _NoSamples(schema, request.batch_size, request.reading)

    return replace(job, tensors=tensors, trainers=[SERVER], peers=clients, data_opener=open_data)


def _train_server(
    split: FederatedSplit, shared: SharedTensors, options: TrainOptions, progress: Progress
) -> TrainResult:
    plan, connection, private = split.plan, options.connection, split.plan.federation.private
    if private and options.evaluation.eval_data:
        cause = f"the server cannot score --eval-data without the private {listed(private)}."
        raise InputError(cause, "Give each client --eval-data of its own.")
    size = options.clients.clients_per_round or plan.federation.clients_per_round
    participation = Participation(options.seed, size).checked(plan.trainers)
    if size < options.clients.min_clients:
        cause = f"a sum needs {options.clients.min_clients} clients, and a round draws {size}."
        raise InputError(cause, "Raise --clients-per-round.")
    connection.require("cert", "key", "peer_cert", who="a federation's server")
    credentials = _credentials(options, [client_name(rank) for rank in range(plan.trainers)])
    settings = SharedSettings.of(options)
    clients = ClientConnections(
        str(connection.listen), credentials, split.digest(), settings, options.timeout
    )

    @contextmanager
    def running(workload: Workload, state: StartingState) -> Iterator[Strategy]:
        rounds = SecureAveraging(split, shared, clients, participation, workload, state, progress)
        yield rounds
        rounds.announce("stopped" if stop_request.is_made else "finished")

    with closing(clients):
        job = _describe_server(split, options.device, clients)
        result = Driver(job, running, replace(options, data=_ON_CLIENTS), progress).run()
    note = f"the private {listed(private)} are not here: each client starts and saves its own"
    return replace(result, notes=[*result.notes, note]) if private else result


def _train_client(
    split: FederatedSplit, shared: SharedTensors, options: TrainOptions, progress: Progress
) -> TrainResult:
    connection, rank = options.connection, options.clients.client
    connection.require("cert", "key", "peer", "peer_cert", who="a client")
    if [name for name, _ in connection.peer] != [SERVER]:
        raise InputError("a client talks only to its server.", "Give --peer server=HOST:PORT.")
    if rank is None or rank >= split.plan.trainers:
        cause = f"a client needs its number, from 0 to {split.plan.trainers - 1}."
        raise InputError(cause, "Give --client N, where the server has --peer-cert client-N=FILE.")
    hello = RoundsHello(split.digest(), SharedSettings.of(options), rank)
    credentials = _credentials(options, [SERVER])
    server = ServerConnection(connection.peer[0][1], credentials, hello, options.timeout, progress)
    job = describe_federation(split, options.device)
    job = replace(
        job,
        trainers=[client_name(rank)],
        tensors=replace(job.tensors, client=rank),
        peers=server,
        joins_at=server.first_step,
        ends_with_others=True,
    )
    started: list[MaskedRounds] = []

    def running(workload: Workload, state: StartingState) -> nullcontext[Strategy]:
        assert isinstance(workload.data, BatchSource)
        repeated = None if options.reading.epochs else RepeatedBatches(workload.data)
        workload = replace(workload, data=Unshared(workload.data))
        roles = Federation(Deployment(job, split, OneProcess()), workload, state, rank, [rank])
        started.append(MaskedRounds(roles, shared, server, options.steps, repeated))
        return nullcontext(started[0])

    with closing(server):
        result = Driver(job, running, _with_own_files(options, rank), progress).run()
    if started and started[0].status == "stopped":
        raise RunError(
            f"the server was asked to stop, so this client did, after step {result.last_step:,}.",
            "Run every side's command again with --resume.",
        )
    note = "--init gave only what this client keeps: the shared parameters are the server's"
    return replace(result, notes=[*result.notes, note]) if options.state.init else result


def _with_own_files(options: TrainOptions, rank: int) -> TrainOptions:
    def own(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(name.replace(CLIENT, str(rank)) for name in names)

    evaluation = replace(options.evaluation, eval_data=own(options.evaluation.eval_data))
    return replace(options, data=own(options.data), evaluation=evaluation)


def _credentials(options: TrainOptions, peers: Sequence[str]) -> Credentials:
    connection = options.connection
    assert connection.cert and connection.key
    certs = dict(connection.peer_cert)
    if certs.keys() != set(peers):
        raise InputError(
            f"--peer-cert names {listed(list(certs))}, and this side talks to {listed(peers)}.",
            f"Give it once for each of those, as in --peer-cert {peers[0]}=FILE.",
        )
    return Credentials.read(connection.cert, connection.key, certs)
