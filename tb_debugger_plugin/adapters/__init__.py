"""The adapters, which are the only code that imports a framework. `agent/contract/` says what one must do."""
