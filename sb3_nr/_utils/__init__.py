"""Utilities that depend on neither radio nor learning code: files, model metadata, signals and plotting."""
