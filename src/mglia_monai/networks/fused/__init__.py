"""Fused CPU kernels for training inverted residual blocks."""
