"""The plain objects that run the written programs: trainers and servers."""
