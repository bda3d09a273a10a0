"""The parts of a decoder. Each function records its kernel calls, and returns the buffer that they write."""
