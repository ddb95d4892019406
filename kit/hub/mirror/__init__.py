"""A copy of a run in a Hub repo."""
