"""A conversion from end to end. `conversion.convert` shows the steps."""
