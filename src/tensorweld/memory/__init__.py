"""Bufferization and buffer assignment: donation, in-place updates and one arena."""
