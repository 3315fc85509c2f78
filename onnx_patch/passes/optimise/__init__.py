"""Rewrites for speed that need no plugin rule. No value changes but for rounding."""
