"""The tables, their rows, and the migrations that make them."""
