"""Checked values and pure policy. Nothing here does I/O."""
