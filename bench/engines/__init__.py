"""How each engine is asked to do the same work."""
