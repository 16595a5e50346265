"""The coordinator's gRPC services, and who may call them."""
