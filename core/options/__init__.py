"""Every command's options, declared once as small nested structs.

The command line, ampify.toml and the Python API all take an option by its field's name.
`declaration` is the mechanism, and `combinations` says which options go together.
"""

from os import PathLike

StrPath = str | PathLike[str]

DEVICES = ("cpu", "gpu")
