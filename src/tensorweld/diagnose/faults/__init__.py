"""Finding a wrong result, tracing it to one decision, and shrinking the program that shows it."""
