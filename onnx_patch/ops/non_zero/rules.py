"""No node is this plugin by itself: `passes/bounded` writes it, with all that follows."""
