"""A conversion from end to end. `stages` lists the steps."""
