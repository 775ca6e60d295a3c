"""What differs between databases: how a statement is spelled, and which driver sends it."""
