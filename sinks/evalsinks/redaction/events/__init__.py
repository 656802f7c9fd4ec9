"""Workers' events: their stored format, which of their fields may leave, and sealing."""
