import json

import nibabel as nib
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import ORIENTATIONS, make_random_mask

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import Lesion, find_lesions, rasterize_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.records.candidates import Candidate, StoredCandidate, encode_candidates, transfer_scores

GRID = Grid((80, 4, 4), np.eye(4))


def make_lesion(*x_indices):
    return Lesion(np.array([[x, 1, 1] for x in x_indices]), GRID)


@given(st.integers(0, 10**6), st.sampled_from(ORIENTATIONS))
def test_stored_candidates_restore_voxels_in_every_storage_order(seed, orientation):
    expected = make_random_mask(seed)
    image = nib.Nifti1Image(expected.astype(np.uint8), np.diag([0.5, 0.6, 0.7, 1])).as_reoriented(orientation)
    mask = Volume(np.asarray(image.dataobj), image.affine)
    grid = mask.reorient().grid
    encoded = encode_candidates([Candidate(lesion, 0.3) for lesion in find_lesions(mask)], grid)
    entries = json.loads(json.dumps([candidate.to_json() for candidate in encoded]))

    actual = np.zeros_like(expected)
    rasterize_lesions((StoredCandidate.from_json(entry).to_candidate(grid).lesion for entry in entries), actual)
    np.testing.assert_array_equal(actual, expected)


def test_only_50_highest_scores_are_encoded_in_descending_order():
    candidates = [Candidate(make_lesion(index), index / 100) for index in range(60)]
    scores = [candidate.score for candidate in encode_candidates(candidates, GRID)]
    assert scores == [index / 100 for index in range(59, 9, -1)]


def test_lesion_gets_highest_overlapping_score_and_none_from_neighbor():
    candidates = [
        Candidate(make_lesion(1, 2), 0.4),
        Candidate(make_lesion(4), 0.9),
        Candidate(make_lesion(10, 11), 0.7),
    ]
    lesions = [make_lesion(2, 3, 4), make_lesion(11), make_lesion(12)]
    assert transfer_scores(candidates, lesions) == [0.9, 0.7, None]
