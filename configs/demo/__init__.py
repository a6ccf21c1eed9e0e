"""The CPU demos: their presets, and the programs that make their inputs and report on them."""
