"""Real base stations: the import of their configs, the live quota controller, and a mock gNB to rehearse against."""
