"""Matrix channels between a gNB's antenna array and the UEs, with their precoders and receivers."""
