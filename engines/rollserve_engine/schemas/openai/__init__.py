"""The parts of OpenAI's wire format that the worker needs too. The rest is in `rollserve.api.openai`."""
