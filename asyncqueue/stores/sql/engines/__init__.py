"""Where transactions run: a file's thread, memory, a server's pool, or the caller's connection."""
