"""DJL's built-in output formatters."""

FORMATTERS = ("json", "jsonlines", "sse", "none")
