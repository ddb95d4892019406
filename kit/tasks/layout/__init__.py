"""The layout gym: pages, edits, metrics, a critic and pictures. It needs no ML library."""
