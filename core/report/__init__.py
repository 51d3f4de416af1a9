"""One result, rendered as JSON, as a diff and as a page."""
