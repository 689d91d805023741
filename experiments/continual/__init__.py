"""Learning tasks in sequence."""
