"""The verbs as stored routines on PostgreSQL."""
