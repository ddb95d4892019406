"""Chooses the settings that the user left open, from the data, the model and the machine."""
