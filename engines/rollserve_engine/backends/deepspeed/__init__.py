"""The back end that runs a model tensor parallel, on several ranks."""
