"""The tab in a real browser, on a real TensorBoard, with real training programs."""
