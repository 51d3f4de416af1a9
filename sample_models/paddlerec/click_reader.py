"""Yields the lines of slot files as the feeds of static_model.py."""

from pathlib import Path

import numpy as np
from paddle.io import IterableDataset

ID_SLOTS = ("click", "user", "ad", "site")


class RecDataset(IterableDataset):
    def __init__(self, file_list, config):
        super().__init__()
        self.file_list = file_list

    def __iter__(self):
        for file in self.file_list:
            for line in Path(file).read_text().splitlines():
                slots = {}
                for word in line.split():
                    slot, value = word.split(":")
                    slots.setdefault(slot, []).append(value)
                ids = [np.array(slots.get(slot, [0]), "int64") for slot in ID_SLOTS]
                dense = np.array(slots.get("dense", [0, 0, 0]), "float32")
                yield [*ids, dense]
