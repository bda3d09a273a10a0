"""Loads that fail for a reason to which `POST /models` gives a status of its own."""

from ..errors import BadRequest, Forbidden, LoadFailed, ModelNotFound


class NothingThere(LoadFailed):
    status, type, status_setting = ModelNotFound.status, ModelNotFound.type, None


class NotAllowed(LoadFailed):
    status, type, status_setting = Forbidden.status, Forbidden.type, None


class BadSettings(LoadFailed):
    status, type, status_setting = BadRequest.status, BadRequest.type, BadRequest.status_setting
