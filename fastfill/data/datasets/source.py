"""The compact index of one folder or COCO file."""

import os
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from fastfill.data.datasets.coco import Categories


class Packed:
    """A list of byte strings in one buffer: 8 bytes of overhead each, and no objects for a forked worker to copy."""

    def __init__(self) -> None:
        self.data, self.ends = bytearray(), array("q", [0])

    def append(self, item: bytes) -> None:
        self.data += item
        self.ends.append(len(self.data))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return bytes(self.data[self.ends[index] : self.ends[index + 1]])


@dataclass
class Source:
    """The images under one folder, with a label record for each if they came with a COCO file."""

    root: Path
    names: Packed = field(default_factory=Packed)
    records: Packed = field(default_factory=Packed)
    categories: Categories = field(default_factory=dict)
    panoptic: Path | None = None  # the folder of label PNGs

    def __len__(self) -> int:
        return len(self.names)

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[index])

    def labelled(self, index: int) -> bool:
        return bool(self.records) and not self.records[index].endswith(b"[]]")
