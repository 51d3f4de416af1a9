"""Everything that crosses between parties. No message asks for anything, or holds free text."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...formats.tensors import Array
from ..hosts.greeting import Digest, Message

# Raised with every change to these messages, or to their order.
VERSION = 1

_Count = Annotated[int, Meta(ge=0)]


class PartySettings(Struct, frozen=True, forbid_unknown_fields=True):
    """The flags of these names, which decide what happens in which step. Of a path, only whether
    it is given."""

    batch_size: int
    data: bool = True
    steps: int | None = None
    epochs: int | None = None
    shuffle: bool = False
    seed: int = 0
    skip_unfinished: bool = False
    eval_data: bool = False
    eval_every: int | None = None
    checkpoint: bool = False
    checkpoint_every: int = 1
    resume: bool = False
    resume_from: int | None = None


class Hello(Message, frozen=True):
    command: Literal["train", "predict"]
    conversion: Digest
    # The sender's place among the parties.
    party: int
    settings: PartySettings
    # None where a party without the label leaves it to the label's owner.
    label_privacy: float | None
    # In `predict`: after how many steps its part was saved, where that is known.
    trained_steps: int | None
    # Random. The label's owner's marks the checkpoints of this run.
    session: Digest


class RowCount(Message, frozen=True):
    """Opens a matching. It also says which batches the sender's program can take."""

    rows: _Count
    smallest_batch: _Count
    has_fixed_batches: bool


class Points(Message, frozen=True):
    """Encrypted ids, end to end."""

    data: bytes


class Matched(Message, frozen=True):
    """The ids that all parties have, in the order in which they are used, and the batches."""

    keys: Array
    smallest_batch: _Count
    has_fixed_batches: bool


class Checkpoints(Message, frozen=True):
    """Each one's step and session. The label's owner answers with the one to go on from."""

    held: list[tuple[_Count, Digest]]


class Place(Message, frozen=True):
    """A digest of the step at which a party starts, and of how many rows each epoch has left."""

    digest: Digest


class Begin(Message, frozen=True):
    """The next batch. It has no samples where the data has ended, and no step in an evaluation."""

    step: int | None
    samples: _Count
    loss_scale: Annotated[float, Meta(gt=0, le=3.5e38)] | None


class Crossed(Struct, frozen=True, forbid_unknown_fields=True):
    values: Array
    offsets: list[Array]


class Tensors(Message, frozen=True):
    """Activations or their gradients, by the names of the plan's crossings."""

    micro_batch: int
    tensors: dict[str, Crossed]


class Outcome(Message, frozen=True):
    """How a step went for the sender. The label's owner answers with how it went for all."""

    overflowed: bool
    had_bad_batch: bool
    stops: bool
    # Sums of squared gradients, in the order of the plan's shared norms.
    norms: list[float]


class Saved(Message, frozen=True):
    """The sender has its part of a checkpoint. The label's owner answers once all have."""

    step: int
    stops: bool
