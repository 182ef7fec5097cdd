"""Shows a verification as one HTML page, which says whether to ship."""
