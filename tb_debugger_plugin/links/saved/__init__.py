"""This package finds saved stops, and feeds the engine with those that are opened."""
