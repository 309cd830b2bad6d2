"""What the experiments need of PyTorch: a recorded pass, replayed under a watcher of its ops."""
