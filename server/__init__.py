"""Everything between a user and the engine."""
