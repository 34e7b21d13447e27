"""The multi-cell layouts of TR 38.901: site and UE positions, propagation and the link budget."""
