"""Turns a name, a saved model or a user's callable into a scheduler, and runs it."""
