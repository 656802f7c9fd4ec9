"""Other tools' results and events, on their way in."""
