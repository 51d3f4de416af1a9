"""The split in the terms of Paddle's own brpc parameter servers."""
