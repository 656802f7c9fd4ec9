"""The public routers: settings and wiring around delivery."""
