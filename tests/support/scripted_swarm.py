"""The scripted back end, with a swarm that is described in the JSON file `option.survey`."""

import json
from pathlib import Path

from rollserve_engine.protocol.control import Coverage, SwarmServer

from .scripted import ScriptedBackend


class SurveyedBackend(ScriptedBackend):
    def __init__(self, config):
        super().__init__(config)
        self.survey, self.reported = Path(config.extra["survey"]), None

    def take_coverage(self):
        known, self.reported = self.reported, self.survey.read_text()
        if self.reported in (known, ""):
            return None
        return Coverage("tiny-hf", 12, [SwarmServer(*server) for server in json.loads(self.reported)])
