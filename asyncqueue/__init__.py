"""A job queue for asyncio."""
