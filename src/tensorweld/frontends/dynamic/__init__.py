"""Dynamic shapes for every front end: symbols and guards at import, and then padding."""
