"""A party's connections to the others, and what they agree on outside the steps.

Every party listens, and dials each of its peers. It sends on the connection that it has dialled,
and receives on the one that it has accepted.
"""

import hashlib
import secrets
import time
from collections.abc import Sequence
from typing import Literal, TypeVar

from msgspec import structs

from ...checkpoint.records import StepRecord
from ...errors import InputError, did_you_mean
from ...execution.stopping import stop_request
from ...options.connection import ConnectionOptions
from ...partition.parties.party_split import PREFIX, Membership
from ...progress import Progress
from ..hosts.certificates import Credentials
from ..hosts.greeting import SMALL_BYTES, Message, check_settings, receive_hello, send_hello
from ..hosts.tls_connections import Connection, Listener, PeerLostError, dial, violation
from .messages import (
    VERSION,
    Checkpoints,
    Hello,
    PartySettings,
    Place,
    Saved,
)

_Message = TypeVar("_Message", bound=Message)
_Given = TypeVar("_Given")

# How many of its latest checkpoints a party offers to go on from.
_MOST_CHECKPOINTS = 500


class Peers:
    """The options and the certificates are checked on construction. Parties go by their bare names.

    After the greeting, the label's owner talks to every party, and the others only to it.
    """

    def __init__(self, party: Membership, options: ConnectionOptions, timeout: float) -> None:
        self._party, self._options, self._timeout = party, options, timeout
        self._names = [name.removeprefix(PREFIX) for name in party.parties]
        self.own, self.leader = self._names[party.number], self._names[0]
        self.leads = party.number == 0
        self.partners = self._names[1:] if self.leads else [self.leader]
        options.require("listen", "cert", "key", "peer", "peer_cert", who="a party")
        assert options.cert and options.key
        self._addresses = self._by_party(options.peer, "--peer", "HOST:PORT", self.partners)
        certs = self._by_party(options.peer_cert, "--peer-cert", "FILE", [*self._addresses])
        self._by_party(options.peer, "--peer", "HOST:PORT", [*certs])
        self._credentials = Credentials.read(options.cert, options.key, certs)
        self._listener: Listener | None = None
        self._dialled: dict[str, Connection] = {}
        self._accepted: dict[str, Connection] = {}
        self.session = secrets.token_hex(16)
        # Whether the label's owner adds noise, as it has said in the greeting.
        self.has_noise = True
        # Whether all parties are stopping after the same step, and whether another asked for it.
        self.all_stop = self.another_stops = False
        self._checkpoint_every, self._saved_step = 1, -1

    def _by_party(
        self, entries: Sequence[tuple[str, _Given]], flag: str, form: str, needed: Sequence[str]
    ) -> dict[str, _Given]:
        others = [name for name in self._names if name != self.own]
        found = {n if n in others else n.removeprefix(PREFIX): given for n, given in entries}
        if unknown := [name for name in found if name not in others]:
            remedy = f"{did_you_mean(unknown[0], others)}The others are {', '.join(others)}."
            raise InputError(f"{flag} names {unknown[0]}, which is no other party.", remedy)
        if lacking := [name for name in needed if name not in found]:
            remedy = f"Add {flag} {lacking[0]}={form}."
            raise InputError(f"{self.own} has no {flag} for {lacking[0]}.", remedy)
        return found

    def greet(
        self,
        command: Literal["train", "predict"],
        settings: PartySettings,
        progress: Progress,
        *,
        label_privacy: float | None = None,
        trained_steps: int | None = None,
    ) -> None:
        """Waits for the others, and checks that all are about to do the same."""
        self._checkpoint_every = settings.checkpoint_every
        self._connect(progress)
        conversion, number = self._party.conversion, self._party.number
        own = Hello(
            command, conversion, number, settings, label_privacy, trained_steps, self.session
        )
        leaders = own
        for connection in self._dialled.values():
            send_hello(connection, VERSION, own)
        for name, connection in self._accepted.items():
            hello = receive_hello(connection, VERSION, Hello, self._timeout)
            self._check(name, own, hello)
            if name == self.leader:
                leaders = hello
        self.session, self.has_noise = leaders.session, leaders.label_privacy != 0

    def send(self, peer: str, message: Message) -> None:
        self._dialled[peer].send(message)

    def broadcast(self, message: Message) -> None:
        """Sends it to every partner."""
        for peer in self.partners:
            self.send(peer, message)

    def receive(self, peer: str, kind: type[_Message], most_bytes: int = SMALL_BYTES) -> _Message:
        return self._accepted[peer].receive(kind, most_bytes)

    def gather(self, kind: type[_Message]) -> dict[str, _Message]:
        """A small message from every partner."""
        return {peer: self.receive(peer, kind) for peer in self.partners}

    def latest_in_common(self, records: Sequence[StepRecord]) -> StepRecord:
        """The last of these checkpoints of which every party has its part."""
        own = {(record.step, record.session): record for record in records[-_MOST_CHECKPOINTS:]}
        if self.leads:
            offers = [set(offer.held) for offer in self.gather(Checkpoints).values()]
            chosen = [key for key in own if key[1] and all(key in offer for offer in offers)][-1:]
            self.broadcast(Checkpoints(chosen))
        else:
            self.broadcast(Checkpoints(list(own)))
            chosen = self.receive(self.leader, Checkpoints).held[:1]
        if not chosen:
            steps = ", ".join(f"{step:,}" for step, _ in list(own)[-5:])
            raise InputError(
                f"the parties have no checkpoint in common: {self.own} has "
                + (f"those of the steps {steps}." if steps else "none."),
                "Give each party the --checkpoint folder of the same job, or start all of them "
                "without --resume in new folders.",
            )
        if chosen[0] not in own:
            raise violation(self.leader, "a checkpoint that it was not offered")
        return own[chosen[0]]

    def wait_until_all_have_saved(self, step: int) -> None:
        is_due = step % self._checkpoint_every == 0 and step != self._saved_step
        stops, self._saved_step = stop_request.is_made, step
        if stops and not (self.all_stop or is_due):
            raise PeerLostError("the other parties have not stopped at this step.")
        if not self.leads:
            self.broadcast(Saved(step, stops))
        heard = self.gather(Saved)
        for peer, saved in heard.items():
            if saved.step != step:
                raise violation(peer, "word of another checkpoint than this step's")
        stops |= any(saved.stops for saved in heard.values())
        if self.leads:
            self.broadcast(Saved(step, stops))
        if stops:
            self.stop_with_all()

    def stop_with_all(self) -> None:
        """Once every party has heard that one of them was asked to stop."""
        self.all_stop = True
        self.another_stops |= not stop_request.is_made
        stop_request.make()

    def check_place(self, place: object) -> None:
        """`place` says where this party starts, in plain numbers."""
        own = Place(hashlib.sha256(repr(place).encode()).hexdigest())
        self.broadcast(own)
        for peer, theirs in self.gather(Place).items():
            if theirs != own:
                raise InputError(
                    f"the checkpoint has used other rows of {self.own}'s files than of {peer}'s.",
                    "Give every party the files of the same days. To start on data of which only "
                    "one party's is new, use --init with the checkpoint, and a new --checkpoint.",
                )

    def close(self) -> None:
        for connection in self._dialled.values():
            connection.close()
        if self._listener:
            self._listener.close()

    def _connect(self, progress: Progress) -> None:
        self._listener = Listener(str(self._options.listen), self._credentials, self._timeout)
        for name, address in self._addresses.items():
            with progress.task(f"Waiting for {name}") as advance:
                self._dialled[name] = dial(
                    name,
                    address,
                    self._credentials,
                    self._timeout,
                    lambda reason: advance(0, status=reason),
                )
        deadline = time.monotonic() + self._timeout
        while absent := [name for name in self._addresses if name not in self._accepted]:
            if time.monotonic() > deadline or not self._dialled[absent[0]].is_open:
                raise PeerLostError(
                    f"{absent[0]} listens, but has not connected to {self._options.listen}.",
                    f"Check the --peer {self.own}=HOST:PORT that it was given.",
                )
            if connection := self._listener.accept(0.5):
                self._accepted[connection.peer] = connection

    def _check(self, name: str, own: Hello, theirs: Hello) -> None:
        if theirs.conversion != own.conversion:
            raise InputError(
                f"{self.own} and {name} hold parts of different conversions.",
                "Run `ampify convert` once, and give each party its folder of that output.",
            )
        if theirs.party != self._names.index(name):
            cause = f"the certificate of {name} is used with another party's folder."
            raise InputError(cause, f"It must run the folder {PREFIX}{name}.")
        if theirs.command != own.command:
            cause = f"{self.own} runs {own.command}, and {name} runs {theirs.command}."
            raise InputError(cause, "Run the same command on all sides.")
        steps = own.trained_steps, theirs.trained_steps
        if None not in steps and steps[0] != steps[1]:
            raise InputError(
                f"{self.own} has weights of step {steps[0]:,}, and {name} of step {steps[1]:,}.",
                "Export every party's part from the same step of one job.",
            )
        ours = structs.asdict(own.settings)
        others = structs.asdict(theirs.settings)
        if None not in (own.label_privacy, theirs.label_privacy):
            ours["label_privacy"], others["label_privacy"] = own.label_privacy, theirs.label_privacy
        check_settings({self.own: ours, name: others})
