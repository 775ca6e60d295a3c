"""The contract's verbs, by subject. Most run one script, named after the verb in lua/."""
