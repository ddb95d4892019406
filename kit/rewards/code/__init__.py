"""The reward that runs a reply's Python code against tests."""
