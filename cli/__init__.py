"""The command line: parse, call core, show."""
