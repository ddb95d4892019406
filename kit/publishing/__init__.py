"""Sharing a run: as a Space with a write-up, or as a model."""
