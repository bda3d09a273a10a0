"""Chat, whichever API it came through: the request, and the parsers of reasoning and tool calls."""
