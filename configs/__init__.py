"""Presets, which --config finds by name."""
