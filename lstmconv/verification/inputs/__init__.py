"""The inputs that two models are compared on."""
