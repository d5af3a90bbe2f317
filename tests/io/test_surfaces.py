"""Property tests: a varied or damaged STL file gives the analytic mask, or an error with its name and the cause."""

import re

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.volume import Volume
from mglia_monai.io import surfaces
from mglia_monai.utils.errors import InputError, wrap_read_errors

SEEDS = st.integers(0, 10**6)
CENTER_MM = np.array([40.0, -30, 10])
FRAME_SIGNS = {"LPS": (-1, -1, 1), "RAS": (1, 1, 1)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("surfaces") / "label.stl"


def make_boxes(rng, frame="LPS"):
    """Return an oblique image, two overlapping rotated boxes as meshes in `frame`, and the mask of their union."""
    grid = Grid.from_center(CENTER_MM, (20, 22, 18), Rotation.random(rng=rng).as_matrix() * rng.uniform(0.6, 1, 3))
    points_mm = apply_affine(grid.affine, np.moveaxis(np.indices(grid.shape), 0, -1))
    meshes = []
    mask = np.zeros(grid.shape, bool)
    for _ in range(2):
        pose = from_matvec(Rotation.random(rng=rng).as_matrix(), CENTER_MM + rng.uniform(-3, 3, 3))
        extents_mm = rng.uniform(3, 9, 3)
        meshes.append(trimesh.creation.box(extents_mm, np.diag([*FRAME_SIGNS[frame], 1]) @ pose))
        mask |= (np.abs(apply_affine(np.linalg.inv(pose), points_mm)) < extents_mm / 2).all(-1)
    return Volume(np.zeros(grid.shape, np.int16), grid.affine), meshes, mask


def encode_stl(meshes, is_binary, header=""):
    if is_binary:
        return f"solid {header}".encode().ljust(80) + trimesh.util.concatenate(meshes).export(file_type="stl")[80:]
    solids = (mesh.export(file_type="stl_ascii").partition("\n")[2].strip() for mesh in meshes)
    return "".join(f"solid {header}\n{solid}\n" for solid in solids).encode()


def read_content(path, content, image):
    path.write_bytes(content)
    with wrap_read_errors(str(path)):
        return surfaces.read_surface(path, image).voxels


@given(seed=SEEDS, is_binary=st.booleans(), frame=st.sampled_from(["LPS", "RAS"]), has_header=st.booleans())
def test_overlapping_boxes_match_analytic_mask(path, seed, is_binary, frame, has_header):
    image, meshes, expected = make_boxes(np.random.default_rng(seed), frame)
    content = encode_stl(meshes, is_binary, f"SPACE={frame}" if has_header else "")
    np.testing.assert_array_equal(read_content(path, content, image), expected)


def test_batched_ray_casting_matches_analytic_mask(path, monkeypatch):
    monkeypatch.setattr(surfaces, "_RAY_TESTS_PER_BATCH", 50)
    image, meshes, expected = make_boxes(np.random.default_rng(0))
    np.testing.assert_array_equal(read_content(path, encode_stl(meshes, is_binary=True), image), expected)


@given(seed=SEEDS, is_binary=st.booleans())
def test_file_truncated_within_second_shell_is_rejected(path, seed, is_binary):
    rng = np.random.default_rng(seed)
    image, meshes, _ = make_boxes(rng)
    content = encode_stl(meshes, is_binary)
    size = rng.integers(len(encode_stl(meshes[:1], is_binary)) + 1, len(content) - 3)
    with pytest.raises(InputError, match=r"label\.stl: it is truncated"):
        read_content(path, content[:size], image)


@given(seed=SEEDS, is_binary=st.booleans())
def test_damaged_file_never_gives_other_mask(path, seed, is_binary):
    rng = np.random.default_rng(seed)
    image, meshes, expected = make_boxes(rng)
    content = bytearray(encode_stl(meshes, is_binary, "SPACE=LPS"))
    offset = rng.integers(len(content))
    content[offset : offset + 4] = rng.choice([rng.bytes(4), b"\xff" * 4, b"9"])
    try:
        actual = read_content(path, content, image)
    except InputError as error:
        assert re.search(r"label\.stl: it is (truncated|damaged|not a closed surface)", str(error))
    else:
        np.testing.assert_array_equal(actual, expected)


def test_file_size_is_limited(path, monkeypatch):
    monkeypatch.setattr(surfaces, "MAX_STL_BYTES", 1000)
    image, meshes, _ = make_boxes(np.random.default_rng(0))
    with pytest.raises(InputError, match="1,284 bytes, and the limit"):
        read_content(path, encode_stl(meshes, is_binary=True), image)
