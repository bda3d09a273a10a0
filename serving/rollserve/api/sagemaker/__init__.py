"""SageMaker's container contract, and a stand-in for its runtime API."""
