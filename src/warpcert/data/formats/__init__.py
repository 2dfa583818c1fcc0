"""One reader for each file format. A reader keeps the file's own units, axes and order of points."""
