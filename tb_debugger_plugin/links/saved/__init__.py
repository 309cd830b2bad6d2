"""The search for saved stops, and the link that feeds the engine with one that is opened."""
