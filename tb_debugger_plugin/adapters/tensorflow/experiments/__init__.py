"""What the experiments need of TensorFlow: the eager ops and graph nodes that lead to a loss, run under a watcher."""
