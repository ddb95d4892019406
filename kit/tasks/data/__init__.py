"""Tasks made from a table: reading it, finding its columns and splitting its rows."""
