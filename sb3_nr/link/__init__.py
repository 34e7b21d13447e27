"""The radio link and its load: channel models, the error model, traffic sources, layouts and recorded traces."""
