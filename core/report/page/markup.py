"""HTML in which every string is text unless it was built here."""

from collections.abc import Iterable, Sequence
from html import escape

from ...ir.listing import printable


class Html(str):
    __slots__ = ()


def joined(children: Iterable[str]) -> Html:
    parts = (c if isinstance(c, Html) else escape(printable(c)) for c in children)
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


def table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()
) -> Html:
    """A heading that starts with `#` marks a column of numbers."""
    kinds = ["number" if heading.startswith("#") else "text" for heading in headings]

    def row(cell: str, texts: Iterable[str]) -> Html:
        return tag("tr", *(tag(cell, t, class_=kind) for t, kind in zip(texts, kinds, strict=True)))

    head = tag("thead", row("th", (heading.lstrip("#") for heading in headings)))
    body = tag("tbody", *(row("td", texts) for texts in rows))
    foot = tag("tfoot", row("td", total)) if total else ""
    return tag("div", tag("table", head, body, foot), class_="scroll")


def option(text: str) -> Html:
    """Part of a command. The page's scripts give it a button that copies it."""
    return tag("span", tag("code", text), class_="option")


def meter(share: float, kind: str = "low") -> Html:
    return tag("span", tag("span", class_=kind, style=f"width:{share:.1%}"), class_="meter")


def folded(count: int, *children: str) -> Html:
    """`count` further items, which open on a click."""
    summary = tag("summary", f"and {count:,} more")
    return tag("details", summary, *children) if count > 0 else Html()


def listed(texts: Sequence[str], most: int = 8) -> Html:
    def with_commas(part: Sequence[str]) -> Html:
        return Html(", ".join(joined([text]) for text in part))

    rest = folded(len(texts) - most, with_commas(texts[most:]))
    return joined([with_commas(texts[:most]) or "none", rest])
