"""The autotuner: picks schedules by measuring them, and saves tuning records for later compiles."""
