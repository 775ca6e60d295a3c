"""What other processes read of a workflow, and do to it."""
