"""Everything that crosses between a federation's server and a client, and what it must hold.

After the greeting, the server sends an `Average`. Then each round is, from the client and back:

    Ready, Begin, Keys or Declined, Roster, Sealed, Sealed, Masked, Survivors, Revealed, Average

A client that has no further part in a round is sent the `Average` in place of the next message.
One that has declined for lack of data may be sent a second `Begin`, which has it repeat its data.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, structs

from ...errors import CheckError, InputError
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FLOATS
from ...options.train import TrainOptions
from ...partition.federated.federated_split import FederatedSplit
from ...tables.table import Tensors
from ..hosts.greeting import (
    SMALL_BYTES,
    Digest,
    Message,
    check_settings,
    receive_hello,
    send_hello,
)
from ..hosts.tls_connections import Connection
from .secure_sum import SEALED_BYTES, SECRET_BYTES, WORD, PublicKeys, largest_value, masked_length

# Raised with every change to these messages, or to their order.
VERSION = 1
SERVER = "server"

# What a name and a shape, or a client's keys, may add to a message.
_ENTRY_BYTES = 1024

_Count = Annotated[int, Meta(ge=0, le=2**53)]


def client_name(rank: int) -> str:
    return f"client-{rank}"


class SharedSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The flags of these names, on which all sides must agree."""

    batch_size: int
    steps: int | None
    epochs: int | None
    seed: int
    checkpoint_every: int
    min_clients: int

    @classmethod
    def of(cls, options: TrainOptions) -> "SharedSettings":
        return cls(
            batch_size=options.batch_size,
            steps=options.steps,
            epochs=options.reading.epochs or (1 if options.steps is None else None),
            seed=options.seed,
            checkpoint_every=options.state.checkpoint_every,
            min_clients=options.clients.min_clients,
        )


class RoundsHello(Message, frozen=True):
    conversion: Digest
    settings: SharedSettings
    # The number that the client has given itself, or that the server has for its certificate.
    client: _Count
    # From the server: the job's random name, which its checkpoints keep, and its step.
    job: Digest = ""
    step: _Count = 0


def greet(
    connection: Connection, own_name: str, own: RoundsHello, seconds: float | None
) -> RoundsHello:
    """The other side's hello, once it is known to be about to do the same."""
    send_hello(connection, VERSION, own)
    peer, theirs = connection.peer, receive_hello(connection, VERSION, RoundsHello, seconds)
    if theirs.conversion != own.conversion:
        raise InputError(
            f"{own_name} and {peer} hold different conversions.",
            "Run `ampify convert` once, and give every side a copy of that folder.",
        )
    if theirs.client != own.client:
        known, given = (own, theirs) if own_name == SERVER else (theirs, own)
        raise InputError(
            f"the certificate of {client_name(known.client)} is used with --client {given.client}.",
            "Give each client the number that the server's --peer-cert has for it.",
        )
    check_settings({own_name: structs.asdict(own.settings), peer: structs.asdict(theirs.settings)})
    return theirs


class Average(Message, frozen=True):
    """The shared tensors after `step`. What never changes is only in a connection's first."""

    step: _Count
    tensors: dict[str, Array]
    # Whether the recipient's update of the last round is in it.
    has_yours: bool
    status: Literal["running", "finished", "stopped"]


class Ready(Message, frozen=True):
    pass


class Begin(Message, frozen=True):
    """The recipient is drawn. Where the round ends follows from its own settings."""

    # Its data has ended, and it is asked to read that again, since the sum has too few others.
    repeats: bool = False


class Keys(Message, frozen=True):
    """The sender has trained, and has an update."""

    keys: PublicKeys


class Declined(Message, frozen=True):
    """The sender has no update: its data has ended, or each of its steps was skipped."""

    has_data: bool


class Roster(Message, frozen=True):
    keys: dict[_Count, PublicKeys]


class Sealed(Message, frozen=True):
    """Encrypted shares: by recipient on the way to the server, and by sender on the way back."""

    shares: dict[_Count, Annotated[bytes, Meta(min_length=SEALED_BYTES, max_length=SEALED_BYTES)]]


class Masked(Message, frozen=True):
    words: Array


class Survivors(Message, frozen=True):
    clients: list[_Count]


class Revealed(Message, frozen=True):
    shares: dict[_Count, Annotated[bytes, Meta(min_length=SECRET_BYTES, max_length=SECRET_BYTES)]]


class Update(NamedTuple):
    """What a round has changed, for one client or as the mean of several."""

    # How far each parameter and each statistic has moved.
    movement: Tensors
    samples: int
    loss: float


class SharedTensors:
    """What leaves a client or its server, and the one vector in which an update is summed.

    A table is in it whole, so that its length says nothing of the rows that a client has used.
    """

    def __init__(self, split: FederatedSplit) -> None:
        plan = split.plan
        self._clients = plan.trainers
        trained = {name for task in plan.tasks for name in task.pushes}
        self._kinds = {p.name: (p.dtype, p.shape) for p in plan.averaged}
        self.parameters = [name for name in self._kinds if name in trained]
        # Whole numbers, such as the histograms of an auc op, stay with their client.
        statistics = {
            name: (str(value.dtype), value.shape or ())
            for name, value in split.on_trainers().items()
            if value.dtype in FLOATS and name not in plan.federation.private
        }
        self.statistics = list(statistics)
        self._kinds |= statistics
        self._changing = [*self.parameters, *self.statistics]
        # The samples and the loss come last.
        self.length = sum(map(self._size, self._changing)) + 2
        self.small_bytes = SMALL_BYTES + _ENTRY_BYTES * plan.trainers
        self.masked_bytes = SMALL_BYTES + masked_length(self.length) * WORD.itemsize

    def in_average(self, is_first: bool) -> list[str]:
        return list(self._kinds) if is_first else self._changing

    def average_bytes(self, is_first: bool) -> int:
        return self.small_bytes + sum(
            _ENTRY_BYTES + self._size(name) * numpy_dtype(self._kinds[name][0]).itemsize
            for name in self.in_average(is_first)
        )

    def fitted(self, name: str, array: Array) -> Array:
        """In the plan's dtype and shape. Paddle gives a scalar with or without a dimension."""
        dtype, shape = self._kinds[name]
        return array.astype(numpy_dtype(dtype), copy=False).reshape(shape)

    def check_average(self, tensors: Mapping[str, Array], is_first: bool) -> None:
        """Raises ValueError, which names what the plan has and never what the message does."""
        if tensors.keys() != set(self.in_average(is_first)):
            raise ValueError("other tensors than the plan shares")
        for name, array in tensors.items():
            dtype, shape = self._kinds[name]
            if (array.dtype.name, array.shape) != (dtype, shape):
                raise ValueError(f"a {name} that is not {dtype}{list(shape)}")

    def packed(self, update: Update) -> Array:
        """A parameter and the loss count by their samples, and a statistic once for each client."""
        vector, start = np.empty(self.length), 0
        for name in self._changing:
            part = vector[start : (start := start + self._size(name))]
            part[:] = update.movement[name].ravel()
            if name not in self.statistics:
                part *= update.samples
            self._check_size(name, part)
        vector[-2:] = update.samples, update.loss * update.samples
        self._check_size("the loss", vector[-1:])
        return vector

    def mean(self, total: Array, clients: int) -> Update:
        """Of the sum of that many clients' vectors."""
        samples, movement, start = round(total[-2]), {}, 0
        for name in self._changing:
            part = total[start : (start := start + self._size(name))]
            count = clients if name in self.statistics else samples
            movement[name] = self.fitted(name, part / count)
        return Update(movement, samples, float(total[-1] / samples))

    def _size(self, name: str) -> int:
        return math.prod(self._kinds[name][1])

    def _check_size(self, name: str, values: Array) -> None:
        if not np.abs(values).max(initial=0) <= largest_value(self._clients):
            raise CheckError(
                f"in this round {name} is not finite, or has moved too far for the secure sum, so "
                "this client has left the job. Nothing of the round was sent or saved.",
                "Check the data for extreme values, and lower the learning rate. Statistics of "
                "features that are not scaled can be kept with `convert --private`.",
            )
