"""The rules for training loops. Each call, backward pass and optimizer step reports here."""
