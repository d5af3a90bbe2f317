"""Inference on complete scans."""

from mglia_monai.inferers.adapter import InfererAdapter
from mglia_monai.inferers.context import DownsampledContext
from mglia_monai.inferers.glia_net import GLIAContext, GLIAWindowPlanner
from mglia_monai.inferers.global_to_local import GlobalToLocalInferer
from mglia_monai.inferers.planner import WindowPlanner
from mglia_monai.inferers.refinement import CandidateRefinement

__all__ = [
    "CandidateRefinement",
    "DownsampledContext",
    "GLIAContext",
    "GLIAWindowPlanner",
    "GlobalToLocalInferer",
    "InfererAdapter",
    "WindowPlanner",
]
