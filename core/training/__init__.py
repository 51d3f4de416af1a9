"""Training in one process, and the options, data and files that every runtime shares."""
