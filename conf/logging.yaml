# The schema is that of Python's logging.config.dictConfig.
version: 1
formatters:
  plain:
    format: "%(asctime)s %(levelname)-7s %(message)s"
handlers:
  console:
    class: logging.StreamHandler
    formatter: plain
root:
  level: WARNING
  handlers: [console]
loggers:
  # Beneath it: rollserve.access (a line per request; /ping at DEBUG), rollserve.load and rollserve.worker.
  rollserve:
    level: INFO
