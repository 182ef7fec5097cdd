"""A verification as one HTML page."""
