"""The result of a scan, and the result directory that stores the results of many."""
