"""ProgramDesc, the protobuf format of `.pdmodel` files."""
