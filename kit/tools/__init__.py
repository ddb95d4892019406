"""Python functions that a model may call: reading its calls, and answering them."""
