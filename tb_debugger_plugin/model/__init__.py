"""Plain data, and the decisions on it, that the server and a program share."""
