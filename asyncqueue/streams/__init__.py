"""Streams as they are stored, written and followed. Items here are encoded; `api` has the types."""
