"""The HTML pages, and the rendering of slices and projections."""
