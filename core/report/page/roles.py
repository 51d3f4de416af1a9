"""A split's roles side by side, with an arrow for each channel in the order of a step."""

from collections import defaultdict

from ..sections import RoleEntry, SplitSection, TravellingEntry
from ..units import counted, size
from .markup import Html, joined, tag

_SERVERS_APART = 3
_TENSORS_SHOWN = 200


def roles_drawing(split: SplitSection) -> Html:
    roles, place = _columns(split["roles"])
    arrows: dict[tuple[int, int], list[TravellingEntry]] = defaultdict(list)
    for channel in split["channels"]:
        arrows[place[channel["source"]], place[channel["target"]]] += channel["tensors"]

    def turn(ends: tuple[int, int]) -> int:
        """Pulls come first, and pushes last."""
        return (roles[ends[1]]["kind"] == "server") - (roles[ends[0]]["kind"] == "server")

    rows = [
        _arrow(row, *ends, roles, arrows[ends])
        for row, ends in enumerate(sorted(arrows, key=turn), start=2)
    ]
    heads = [_role(column, role, len(rows)) for column, role in enumerate(roles)]
    grid = tag("div", *heads, *rows, class_="roles", style=f"--halves:{2 * len(roles)}")
    traffic = split["traffic"]
    when = "a step" if traffic["every"] == 1 else counted(traffic["every"], "step")
    caption = f"What travels in {when}, at most, at batch {traffic['batch']:,}."
    return joined(
        [tag("div", grid, class_="scroll", id="roles"), tag("p", caption, class_="muted")]
    )


def _columns(roles: list[RoleEntry]) -> tuple[list[RoleEntry], dict[str, int]]:
    """The roles to draw, servers first, and each name's column. Many servers share one."""
    servers = [role for role in roles if role["kind"] == "server"]
    others = [role for role in roles if role["kind"] != "server"]
    place = {}
    if len(servers) > _SERVERS_APART:
        place = {role["name"]: 0 for role in servers}
        servers = [RoleEntry(name=counted(len(servers), "server"), kind="server", workers=1)]
    drawn = servers + others
    return drawn, place | {role["name"]: column for column, role in enumerate(drawn)}


def _role(column: int, role: RoleEntry, arrows: int) -> Html:
    workers = tag("small", counted(role["workers"], "worker")) if role["workers"] > 1 else ""
    tint = "other-box" if role["kind"] == "server" else "low-box"
    head = f"grid-area:1/{2 * column + 1}/2/span 2"
    line = f"grid-area:2/{2 * column + 1}/span {arrows + 1}"
    box = tag("div", tag("b", role["name"]), workers, class_=f"box {tint}", style=head)
    return joined([box, tag("div", class_="lifeline", style=line)])


def _arrow(
    row: int, source: int, target: int, roles: list[RoleEntry], tensors: list[TravellingEntry]
) -> Html:
    left, right = sorted((source, target))
    label = f"{size(sum(t['bytes'] for t in tensors))} in {counted(len(tensors), 'tensor')}"
    ends = f"{roles[source]['name']} to {roles[target]['name']}"
    lines = [_tensor(tensor) for tensor in tensors[:_TENSORS_SHOWN]]
    if len(lines) < len(tensors):
        lines.append(tag("small", f"report.json has the other {len(tensors) - len(lines):,}."))
    return tag(
        "details",
        tag("summary", tag("b", ends), " ", tag("span", label)),
        *lines,
        class_="edge" if source < target else "edge leftward",
        style=f"grid-area:{row}/{2 * left + 2}/auto/{2 * right + 2};--gaps:{right - left}",
    )


def _tensor(tensor: TravellingEntry) -> Html:
    dims = ",".join("?" if dim < 0 else str(dim) for dim in tensor["shape"])
    kind = ", a gradient" if tensor.get("is_gradient") else ""
    typed = f" {tensor['dtype']}[{dims}]{kind}: {size(tensor['bytes'])}"
    return tag("small", tag("code", tensor["name"]), typed)
