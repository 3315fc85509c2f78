"""Shows what a model makes of pictures: a line of JSON for each, and a drawing."""
