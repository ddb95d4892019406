"""Python functions that a model may call: their schemas, and answering its calls."""
