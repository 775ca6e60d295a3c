"""The contract's verbs, in portable SQL."""
