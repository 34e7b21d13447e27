"""Refining a trained CandidatePolicy by evolution strategies."""
