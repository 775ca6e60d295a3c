"""How a commit reaches the workers and watchers that wait for it."""
