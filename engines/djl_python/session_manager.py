"""State that a handler keeps between the requests of one session."""

from rollserve_engine.handlers.djl.sessions import Session, SessionManager

__all__ = ["Session", "SessionManager"]
