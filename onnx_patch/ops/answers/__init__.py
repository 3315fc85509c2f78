"""Boxes, key points, masks and maps, from the network's pixels to the frame's."""
