"""The only code that imports a framework. An adapter loads once the program has imported its framework."""
