"""A run as a Hugging Face Space."""
