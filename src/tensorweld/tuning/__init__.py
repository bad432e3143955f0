"""Picks schedules by measuring them, and remembers the verdicts for later compiles."""
