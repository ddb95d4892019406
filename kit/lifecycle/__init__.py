"""A session on a run: what the run is made of, its plan, and the order of its stages."""
