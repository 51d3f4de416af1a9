"""Which party runs each op of the forward pass, and the cuts that would give its data away."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from ...analysis.constants import constant_ops
from ...analysis.graph import TrainingGraph
from ...analysis.scoring import label_feeds
from ...errors import InputError, did_you_mean
from ...ir.dataflow import touched, upstream, written
from ...ir.model import Op, Program, Value
from ...ir.ports import has_trait
from ...options.parsers import expanded_range
from ..cut.owners import Owners, makers

# Beside the ops that only move elements, these leave a feed's values plain to see.
_TRANSPARENT = ("cast", "scale", "share_data")


def own_by_party(
    program: Program, graph: TrainingGraph, parties: Sequence[str]
) -> tuple[Owners, list[str]]:
    """Returns the owners and the parties' names. Each of `parties` is NAME=FEEDS.

    Party 0 is the one with the label. It also runs every op that reads from several parties.
    """
    feeds, labels = _feed_owners(program, parties), _labels(program, graph)
    if others := [label for label in labels if feeds[label] != feeds[labels[0]]]:
        raise InputError(
            f"the cut would send the label {others[0].name} of {feeds[others[0]]} to "
            f"{feeds[labels[0]]}, which has the label {labels[0].name} and computes the loss.",
            "Give all the labels to one --party.",
        )
    names = list(dict.fromkeys([feeds[labels[0]], *(p.partition("=")[0] for p in parties)]))
    owners = Owners(inputs={feed: names.index(name) for feed, name in feeds.items()})
    homes, fixed = dict(owners.inputs), constant_ops(program)
    ops = [op for op in graph.forward if op not in fixed and written(op)]
    for op in ops:
        if roles := {homes[value] for value in touched(op) if value in homes}:
            owners.ops[op] = roles.pop() if len(roles) == 1 else 0
            homes |= dict.fromkeys(written(op), owners.ops[op])
    _own_parameters(program, ops, owners, names)
    _refuse_raw_feeds(program, ops, owners, names, labels)
    return owners, names


def _feed_owners(program: Program, parties: Sequence[str]) -> dict[Value, str]:
    feeds = {feed.name: feed for feed in program.feeds()}
    read = {value for op in program.walk() for value in op.operands()}
    owners: dict[Value, str] = {}
    for entry in parties:
        party, _, listed = entry.partition("=")
        for name in _feeds_named(party, listed, feeds):
            if (other := owners.setdefault(feeds[name], party)) != party:
                cause = f"the feed {name} is given to both {other} and {party}."
                raise InputError(cause, "Give each feed to one --party.")
        if read.isdisjoint(feed for feed, owner in owners.items() if owner == party):
            raise InputError(f"no op reads the feeds of {party}.", "Leave that --party out.")
    if orphans := [name for name, feed in feeds.items() if feed in read and feed not in owners]:
        noun = "feed" if len(orphans) == 1 else "feeds"
        raise InputError(
            f"no party owns the {noun} {', '.join(orphans)}.",
            f"Give each feed to one party, as in --party NAME={orphans[0]}.",
        )
    return owners


def _feeds_named(party: str, listed: str, feeds: Collection[str]) -> Iterator[str]:
    """Each word of the list is a feed's name, a glob, or a range such as C1..C26."""
    for word in listed.split(","):
        for pattern in [word] if word in feeds else expanded_range(word, "--party"):
            if pattern in feeds:
                yield pattern
            elif found := [name for name in feeds if fnmatchcase(name, pattern)]:
                yield from found
            else:
                remedy = f"{did_you_mean(pattern, feeds)}The feeds are {', '.join(feeds)}."
                raise InputError(f"--party {party} names {pattern}, which is no feed.", remedy)


def _labels(program: Program, graph: TrainingGraph) -> list[Value]:
    """For a loss that ampify does not know, the label is the feed that meets the weights last."""
    if labels := label_feeds(program):
        return labels
    of_loss = upstream(seed.loss for seed in graph.seeds)
    feeds = program.feeds()
    # The feed that a value comes from without any weight, how many weighted ops lie before each
    # other value, and the least such depth at which each feed joins them.
    plain = {feed: feed for feed in feeds}
    depths = {value: 0 for value in program.inputs if value.cell.persistable}
    met: dict[Value, int] = {}
    for op in (op for op in graph.forward if op in of_loss):
        fed = [plain[value] for value in touched(op) if value in plain]
        if learned := [depths[value] for value in touched(op) if value in depths]:
            depths |= dict.fromkeys(written(op), max(learned) + 1)
            met |= {feed: min(max(learned), met.get(feed, len(of_loss))) for feed in fed}
        elif fed:
            plain |= dict.fromkeys(written(op), fed[0])
    if not met:
        raise InputError("the loss depends on no feed.", "Convert it without --party.")
    return [max(met, key=met.__getitem__)]


def _own_parameters(program: Program, ops: list[Op], owners: Owners, names: list[str]) -> None:
    """What follows from the weights alone belongs to the party that uses it."""
    users: dict[Value, set[int]] = {}
    for op in reversed(ops):
        roles = {role for value in written(op) for role in users.get(value, ())}
        roles = {owners.ops[op]} if op in owners.ops else roles
        for value in touched(op):
            users.setdefault(value, set()).update(roles)
        if roles:
            owners.ops.setdefault(op, min(roles))
    stored = {
        value: users[value]
        for value in program.inputs
        if value.cell.persistable and users.get(value)
    }
    if shared := [
        f"{value.name} is read by {' and '.join(names[role] for role in sorted(roles))}"
        for value, roles in stored.items()
        if len(roles) > 1
    ]:
        raise InputError(
            f"two parties would read one parameter: {'; '.join(shared)}.",
            "Give the feeds that use it to one --party, or build a parameter for each party.",
        )
    owners.inputs |= {value: min(roles) for value, roles in stored.items()}
    homes = dict(owners.inputs)
    for op in ops:
        known = (homes[value] for value in touched(op) if value in homes)
        homes |= dict.fromkeys(written(op), owners.ops.setdefault(op, next(known, 0)))


def _refuse_raw_feeds(
    program: Program, ops: list[Op], owners: Owners, names: list[str], labels: list[Value]
) -> None:
    """No feed may cross before it has met a weight. Concatenation or a copy does not hide it."""
    raw = {feed: [feed] for feed in program.feeds()}
    learned = {value for value in program.inputs if value.cell.persistable}
    made_by, sent = makers(program), dict[Value, str]()
    for op in ops:
        for value in filter(raw.__contains__, read := touched(op)):
            home = owners.ops[made_by[value]] if value in made_by else owners.inputs[value]
            if home != owners.ops[op]:
                sent |= dict.fromkeys(raw[value], names[owners.ops[op]])
        if not learned.isdisjoint(read):
            learned.update(written(op))
            is_copy = has_trait(op, "moves") or op.kind in _TRANSPARENT
            read = op.inputs.get("x", []) if is_copy and op.kind != "embedding" else []
        if feeds := list({feed: None for value in read for feed in raw.get(value, ())}):
            raw |= dict.fromkeys(written(op), feeds)
    if leaks := [
        f"the {'label' if feed in labels else 'raw feed'} {feed.name} of "
        f"{names[owners.inputs[feed]]} to {target}"
        for feed, target in sent.items()
    ]:
        raise InputError(
            f"the cut would send {', and '.join(leaks)}.",
            "Give it to the --party that reads it, or put a layer of its own party after it.",
        )
