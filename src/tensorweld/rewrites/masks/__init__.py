"""Comparisons, selects and iotas, simplified by what value range analysis proves."""
