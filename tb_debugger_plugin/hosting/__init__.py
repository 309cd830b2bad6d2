"""The code that joins the engine to its links and routes, inside TensorBoard."""
