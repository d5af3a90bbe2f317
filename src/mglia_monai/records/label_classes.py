"""The classes of a label map, and the output channels of a network."""

from enum import IntEnum


class LabelClass(IntEnum):
    """The values of a uint8 label map after it has been read, whatever values its file used."""

    BACKGROUND = 0
    ANEURYSM = 1
    ARTERY = 2
    VEIN = 3
    IGNORED = 4
    """Excluded from training and from scoring."""
    UNLABELED = 5
    """Not an aneurysm, but possibly a vessel that partial vessel labels omit."""


class OutputChannel(IntEnum):
    """The channels of a network's output. A network without vessel outputs has only the first."""

    ANEURYSM = 0
    ARTERY = 1
    """Includes aneurysms."""
    VEIN = 2
