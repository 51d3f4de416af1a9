"""HTML in which every string is text unless it was built here."""

from collections.abc import Iterable, Sequence

from ...ir.listing import printable

# html.escape would load its table of 2,000 entities at every start.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"})


class Html(str):
    __slots__ = ()


def joined(children: Iterable[str]) -> Html:
    parts = (c if isinstance(c, Html) else printable(c).translate(_ESCAPES) for c in children)
    return Html("".join(parts))


def tag(name: str, *children: str, **attributes: str) -> Html:
    """`class_` stands for the attribute class, and `data_code` for data-code."""
    spelt = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{joined([value])}"'
        for key, value in attributes.items()
    )
    return Html(f"<{name}{spelt}>{joined(children)}</{name}>")


def section(name: str, title: str, *children: str) -> Html:
    return tag("section", tag("h2", title), *children, id=name)


def facts(rows: Iterable[tuple[str, str]]) -> Html:
    return tag("dl", *(joined([tag("dt", label), tag("dd", text)]) for label, text in rows))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    """A heading that starts with `#` marks a column of numbers."""
    kinds = ["number" if heading.startswith("#") else "text" for heading in headings]

    def row(cell: str, texts: Iterable[str]) -> Html:
        return tag("tr", *(tag(cell, t, class_=kind) for t, kind in zip(texts, kinds, strict=True)))

    head = tag("thead", row("th", (heading.lstrip("#") for heading in headings)))
    body = tag("tbody", *(row("td", texts) for texts in rows))
    return tag("div", tag("table", head, body), class_="scroll")


def meter(share: float, kind: str = "low") -> Html:
    return tag("span", tag("span", class_=kind, style=f"width:{share:.1%}"), class_="meter")


def listed(texts: Sequence[str], most: int = 8) -> str:
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more or "none"
