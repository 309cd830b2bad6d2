"""The state that the server owns. It knows neither HTTP nor gRPC."""
