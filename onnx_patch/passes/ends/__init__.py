"""Passes that change the model's own inputs and outputs. Their result is the model from then on."""
