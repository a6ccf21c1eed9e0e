"""Small programs around the scripts."""
