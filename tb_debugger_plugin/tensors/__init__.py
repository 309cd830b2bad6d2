"""The array work that needs only NumPy: dtypes, statistics, slices, expressions and windows."""
