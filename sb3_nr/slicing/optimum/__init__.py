"""The scheduler `optimal`, and the integer program with which it proves bounds."""
