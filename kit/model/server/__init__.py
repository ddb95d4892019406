"""Sampling from a vLLM server, which is sent each version of the adapter."""
