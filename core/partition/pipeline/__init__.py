"""Pipeline stages: `--heter` cuts the trainer by device, and steps it in micro-batches."""
