"""Grids, volumes, resampling and lesions. Training and inference share this package and its conventions.

Voxel coordinates
    An array has shape (X, Y, Z), in any memory layout. Integer coordinates are voxel centers, so voxel `i` spans
    `i - 0.5` to `i + 0.5`. A set of points has shape (..., 3). A `Box` is a tuple of slices with exclusive stops.
Affine
    A 4x4 matrix from voxel coordinates to millimeters. Its columns may be oblique, sheared or mirrored.
World frame
    The file's patient frame, as RAS: x increases to the patient's right, y to anterior and z to superior. Readers
    convert other units and frames. DICOM, MetaImage and STL files are LPS, which `LPS_TO_RAS` converts in both
    directions. Reported positions are in the world frame, and their names end in `_ras_mm`.
Storage order
    The axis order and directions of the file. Masks and probability maps are written on this grid.
Reoriented
    `Volume.reorient` permutes and flips the axes to the order nearest to RAS, without moving any voxel in the world
    frame. Labels, lesions, stored candidates and the fingerprint use this order.
Scan frame
    `Volume.to_scan_frame` moves the origin to the scan's center and rotates the frame onto the reoriented axes
    (orthogonalized, if they are sheared). Networks see only this frame, so that no prediction depends on the
    storage order or on the world origin.
Interpolation
    Trilinear, with the edge voxels replicated beyond the volume.
Normalized coordinates
    `Grid.compute_theta` follows `torch.nn.functional.affine_grid` with `align_corners=False`: a grid spans -1 to 1
    between its outer faces, and the last array axis comes first.
Lesion
    A 26-connected component of a mask.
"""
