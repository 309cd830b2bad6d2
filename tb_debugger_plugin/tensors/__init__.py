"""Array work that needs only NumPy: dtypes, statistics, slices, expressions, windows."""
