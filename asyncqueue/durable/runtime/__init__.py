"""What runs a workflow's code in a worker."""
