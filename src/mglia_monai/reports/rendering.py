"""The three orthogonal views in radiological convention, and image encoding for pages."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

JPEG_QUALITY = 85


class View(NamedTuple):
    """An orthogonal view.

    Attributes:
        name: the plane's name.
        axes: (3, 3) matrix whose rows are the RAS directions of increasing row, column and slice index.
        orientation_labels: the letters at the left, right, top and bottom of the image.
    """

    name: str
    axes: np.ndarray
    orientation_labels: str

    def orient_array(self, voxels: np.ndarray) -> np.ndarray:
        """Return a view of an array with RAS axes that is indexed by (row, column, slice)."""
        flips = tuple(slice(None, None, sign) for sign in self.axes.sum(1))
        return voxels.transpose(np.abs(self.axes).argmax(1))[flips]


VIEWS = (
    View("Axial", np.array([(0, -1, 0), (-1, 0, 0), (0, 0, 1)]), "RLAP"),
    View("Coronal", np.array([(0, 0, -1), (-1, 0, 0), (0, 1, 0)]), "RLSI"),
    View("Sagittal", np.array([(0, 0, -1), (0, -1, 0), (1, 0, 0)]), "APSI"),
)


def convert_to_grayscale(hu: np.ndarray, window_hu: tuple[float, float]) -> Image.Image:
    """Return the 8-bit image of a 2D array, in which `window_hu` spans black to white."""
    min_hu, max_hu = window_hu
    return Image.fromarray(((hu - min_hu) * (255 / (max_hu - min_hu))).clip(0, 255).astype(np.uint8))


def encode_jpeg_uri(image: Image.Image) -> str:
    """Return `image` as a JPEG data URI."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return f"data:image/jpeg;base64,{encode_base64(buffer.getvalue())}"


def encode_base64(data: bytes) -> str:
    """Return the Base64 text of `data`."""
    return base64.b64encode(data).decode()
