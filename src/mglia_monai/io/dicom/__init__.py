"""DICOM input: file access, headers, pixel decoding, series assembly and selection, and Segmentations.

Errors, warnings and log messages of this package contain no path and no free text from a header, since either may
identify a patient. They consist of fixed text, hashes and numbers.
"""
