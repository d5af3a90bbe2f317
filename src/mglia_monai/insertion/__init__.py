"""Aneurysm insertion, for `mglia insert`, the simulator and the patch sampler."""

from mglia_monai.insertion.inserter import AneurysmInserter

__all__ = ["AneurysmInserter"]
