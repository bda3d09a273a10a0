"""DJL Serving's management API."""
