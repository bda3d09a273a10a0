"""OpenAI's routes for speech."""
