"""Federated training, with the statistics, assessment and evaluation that go with it."""
