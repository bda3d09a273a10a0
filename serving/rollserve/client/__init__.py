"""A client of any OpenAI-compatible server, for `rollserve chat`, `rollserve bench` and the project's benchmarks."""
