"""From a run's records to verdicts, tables, the chart and the performance page."""
