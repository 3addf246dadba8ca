"""The two readers, and what weighs their opinions."""
