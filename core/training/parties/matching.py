"""Finds the rows that all parties have, by OpenMined's private set intersection (ECDH on P-256).

The label's owner is that protocol's client toward each other party, and so learns which of its own
ids that one has. It then names the ids that all have, each of which the others hold already.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from ...data.batches import generator_of
from ...data.epoch_schedule import Batching
from ...data.matched_rows import PartyRows
from ...data.schema import Schema
from ...data.sources import Files
from ...errors import InputError, RunError
from ...formats.tensors import Array
from ...options.train import ReadingOptions
from ...progress import Progress
from ..hosts.greeting import SMALL_BYTES
from ..hosts.tls_connections import violation
from .messages import Matched, Points, RowCount
from .peers import Peers

MOST_ROWS = 20_000_000
_POINT_BYTES = 33
_IDS_A_MESSAGE = 5000
# Each intersection reads all of the peer's ids again, so there are few of them.
_INTERSECTIONS = 10


def _load_psi() -> Any:
    try:
        return import_module("private_set_intersection.python")
    except ImportError as error:
        cause = f"matching rows needs openmined-psi, which does not load: {error}."
        remedy = "Install ampify with its `parties` extra."
        if os.name == "nt":
            remedy = "It has no build for Windows. Run this party on Linux, or in WSL."
        raise RunError(cause, remedy) from error


def read_own_rows(
    names: Sequence[str], schema: Schema, size: int, options: ReadingOptions, id_column: str | None
) -> PartyRows:
    if id_column is None:
        raise InputError(
            "a party needs --id-column, to find the rows that the others have too.",
            "Name its column of ids, which may be whole numbers or text.",
        )
    if generator_of(names):
        cause = f"{names[0]} is a function, and a party's rows are matched before the first step."
        raise InputError(cause, "Write its samples to files, and give those.")
    _load_psi()
    return PartyRows.read(Files(names, schema.with_key(id_column), size, options), id_column)


def match_rows(
    peers: Peers, rows: PartyRows, keeps_order: bool, flag: str, progress: Progress
) -> tuple[Array, Batching]:
    """The keys that all parties have, in the order of their use, and the batches that suit all.

    They rise, since the order of the label's owner's files may follow the labels. With
    `keeps_order`, they have that order.
    """
    own = rows.files.batching
    if len(rows.keys) > MOST_ROWS:
        cause = f"{flag} has {len(rows.keys):,} rows, and ampify matches at most {MOST_ROWS:,}."
        raise InputError(cause, "Train on parts of the data, one run each, with --resume.")
    peers.broadcast(RowCount(len(rows.keys), own.smallest, own.is_fixed))
    counts = peers.gather(RowCount)
    for peer, count in counts.items():
        if count.rows > MOST_ROWS:
            raise violation(peer, f"word of more than {MOST_ROWS:,} rows")
    if peers.leads:
        keys = _as_client(peers, rows.keys, counts, f"Matching {flag}", progress)
        matched = Matched(
            keys if keeps_order else np.sort(keys),
            max(own.smallest, *(count.smallest_batch for count in counts.values())),
            own.is_fixed or any(count.has_fixed_batches for count in counts.values()),
        )
        peers.broadcast(matched)
    else:
        _as_server(peers, rows.keys, counts[peers.leader].rows, f"Matching {flag}", progress)
        matched = peers.receive(peers.leader, Matched, SMALL_BYTES + rows.keys.nbytes)
        if not _are_among(matched.keys, rows.keys):
            raise violation(peers.leader, "ids that this party does not have")
    if not len(matched.keys):
        raise InputError(
            f"the parties' {flag} have no id in common.",
            "Check that --id-column holds the same ids on all sides, written the same way.",
        )
    smallest = min(max(matched.smallest_batch, 1), own.size)
    return matched.keys, replace(own, smallest=smallest, is_fixed=matched.has_fixed_batches)


def _as_client(
    peers: Peers, keys: Array, counts: dict[str, RowCount], title: str, progress: Progress
) -> Array:
    psi = _load_psi()
    client = psi.client.CreateWithNewKey(True)
    holders = np.zeros(len(keys), np.int64)
    with progress.task(title, len(keys) * (1 + len(counts))) as advance:
        for ids in _in_messages(keys):
            peers.broadcast(Points(b"".join(client.CreateRequest(ids).encrypted_elements)))
            advance(len(ids))
        for peer, count in counts.items():
            setup = psi.ServerSetup()
            theirs = (point for points in _received(peers, peer, count.rows) for point in points)
            setup.raw.encrypted_elements.extend(sorted(theirs))
            first, answers = 0, list[bytes]()
            for points in _received(peers, peer, len(keys)):
                answers += points
                is_last = first + len(answers) == len(keys)
                if is_last or len(answers) * _INTERSECTIONS >= max(len(keys), count.rows):
                    response = psi.Response(encrypted_elements=answers)
                    found = _refusing(peer, client.GetIntersection, setup, response)
                    holders[first + np.array(found, np.int64)] += 1
                    advance(len(answers))
                    first, answers = first + len(answers), []
    shared: Array = keys[holders == len(counts)]
    return shared


def _as_server(peers: Peers, keys: Array, asked: int, title: str, progress: Progress) -> None:
    psi = _load_psi()
    server = psi.server.CreateWithNewKey(True)
    # Otherwise the place of a match among the messages would tell where it stands in the files.
    order = np.argsort(np.frombuffer(os.urandom(8 * len(keys)), np.uint64))
    with progress.task(title, len(keys) + asked) as advance:
        for ids in _in_messages(keys[order]):
            # The raw form has no false matches, unlike a filter.
            setup = server.CreateSetupMessage(0.0, 1, ids, psi.DataStructure.RAW)
            peers.broadcast(Points(b"".join(setup.raw.encrypted_elements)))
            advance(len(ids))
        for points in _received(peers, peers.leader, asked):
            request = psi.Request(reveal_intersection=True, encrypted_elements=points)
            response = _refusing(peers.leader, server.ProcessRequest, request)
            peers.broadcast(Points(b"".join(response.encrypted_elements)))
            advance(len(points))


def _in_messages(keys: Array) -> Iterator[list[str]]:
    for first in range(0, len(keys), _IDS_A_MESSAGE):
        yield list(map(str, keys[first : first + _IDS_A_MESSAGE].tolist()))


def _received(peers: Peers, peer: str, count: int) -> Iterator[list[bytes]]:
    """That many encrypted ids, message by message."""
    for first in range(0, count, _IDS_A_MESSAGE):
        size = min(count - first, _IDS_A_MESSAGE) * _POINT_BYTES
        data = peers.receive(peer, Points, SMALL_BYTES + size).data
        if len(data) != size:
            raise violation(peer, "another number of encrypted ids than it has announced")
        yield [data[start : start + _POINT_BYTES] for start in range(0, size, _POINT_BYTES)]


def _refusing(peer: str, step: Any, *messages: Any) -> Any:
    try:
        return step(*messages)
    except RuntimeError:
        raise violation(peer, "an encrypted id that is no point of the curve") from None


def _are_among(keys: Array, own: Array) -> bool:
    is_list = keys.dtype == np.int64 and keys.ndim == 1
    return is_list and len(np.intersect1d(keys, own)) == len(keys)
