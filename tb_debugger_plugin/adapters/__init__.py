"""Adapters are the only code that imports a framework. `agent/contract.py` says what one must do."""
