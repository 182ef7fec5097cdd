"""Show a verification as one HTML page."""
