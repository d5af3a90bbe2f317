"""Attenuation values that several packages share, in Hounsfield units."""

AIR_HU = -1024
"""The lower bound of every scan as it is read."""
AIR_THRESHOLD_HU = -500
"""A voxel below this value is air."""
DOWNSAMPLED_AIR_THRESHOLD_HU = -300
"""A block whose mean is below this value is air, a head rest or foam."""
SOFT_TISSUE_HU = 40
"""Brain and unenhanced blood."""
