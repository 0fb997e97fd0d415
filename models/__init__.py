"""transformers' models on the operators, in one process. Private: one folder for each family."""
