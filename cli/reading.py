"""The flags that say how `train` and `verify` read files of samples."""

from ampify.core.data.reading_options import DATA_FORMATS

from .flags import Flag, Word, flag


def reading_flags() -> list[Flag]:
    return [
        flag("--data-format", type=Word(DATA_FORMATS), help="[told from the files]"),
        flag("--slots", metavar="A,B=FEED,..", help="MultiSlot's order, or each slot's feed."),
        flag("--max-bad-lines", type=int, metavar="N", help="Skip that many, and count them. [0]"),
    ]
