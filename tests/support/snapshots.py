"""Comparing folders."""


def snapshot(folder):
    """The bytes of each file under `folder`."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
