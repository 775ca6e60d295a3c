"""Reaching the right Redis server: URLs, connections, subscriptions and failover."""
