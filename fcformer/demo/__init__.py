"""The demo, and the synthetic scenes and pedestrians that it and the tests use."""
