"""TFLite Micro and Ethos-U: their profiles, and what firmware must know of a file."""
