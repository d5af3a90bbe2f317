"""DICOM series as the cases of a batch or a dataset."""
