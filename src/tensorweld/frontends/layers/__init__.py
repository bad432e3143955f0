"""The layers of a transformer as graphs, for any front end that meets them as single ops."""
