"""Carries each axis whose length depends on values at its upper bound, with a count.

The rows that count come first. Those after them are padding, which may hold anything, so a node
that looks across rows or takes them for indices is first given padding that does no harm.
"""
