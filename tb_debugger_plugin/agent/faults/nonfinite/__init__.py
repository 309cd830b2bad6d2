"""NaNs and Infs: their causes and remedies, and those that are no fault."""
